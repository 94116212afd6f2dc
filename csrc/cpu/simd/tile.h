// The one micro-kernel: a tile of accumulators, each summing its products in the order of k.
//
// An accumulator never meets another row's data, so the shape of a tile changes speed and nothing
// else. Matrix products and both halves of attention are batch-invariant for this reason.
#pragma once

#include "cpu/simd/formats.h"

namespace rollout {
namespace {

struct Fused {
  static constexpr int kInputs = 1;  // that one step multiplies
  static ROLLOUT_INLINE Floats broadcast(const float* factor) { return splat(*factor); }
  static ROLLOUT_INLINE void add_product(Floats& sum, Floats a, Floats b) { fma_into(sum, a, b); }
};

// Readers widen one row of the right-hand operand to fp32, in registers.
template <ElementType Type, int Count>
struct PlainRow : Fused {
  static constexpr int kVectors = Count, kBytes = Count * kLanes * bytes_of(Type);
  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    ROLLOUT_UNROLL
    for (int v = 0; v < Count; ++v, row += kBytes / Count) {
      if constexpr (Type == ElementType::kFloat32) out[v] = load(row);
      if constexpr (Type == ElementType::kBFloat16) out[v] = widen_bfloat16(load<Shorts>(row));
      if constexpr (Type == ElementType::kFloat16) out[v] = widen_float16(load<Shorts>(row));
      if constexpr (Type == ElementType::kFp8) out[v] = load_fp8(row);
    }
  }
};

// One input's weights in a panel.
template <ElementType Type>
struct PanelRow : PlainRow<Type, 2> {};

template <>
struct PanelRow<ElementType::kBFloat16> : Fused {
  static constexpr int kVectors = 2, kBytes = 2 * kLanes * 2;
  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    Words pairs = load<Words>(row);
#if defined(ROLLOUT_INTRINSIC)
    asm("" : "+v"(pairs));  // one load, not one for each use
#endif
    out[0] = Floats(pairs << 16);
    out[1] = Floats(pairs & 0xffff0000u);
  }
};

// A row from each of `Runs` operands, side by side, so that a broadcast serves more products.
template <class Row, int Runs>
struct MultiPanelReader : Row {
  static constexpr int kVectors = Runs * Row::kVectors, kBytes = Row::kBytes;
  ptrdiff_t apart;

  ROLLOUT_INLINE void read(const char* row, Floats* out) const {
    ROLLOUT_UNROLL
    for (int run = 0; run < Runs; ++run) Row::read(row + run * apart, out + run * Row::kVectors);
  }
};

// AVX-512 widens its tiles in this way, and NEON makes them taller instead.
constexpr int kMostRuns = kLanes == 16 ? 2 : 1;

// Memory that is wanted soon, requested a little at a time so that it arrives under the arithmetic.
struct Lookahead {
  uintptr_t address;  // an integer, because it may run past the end of a buffer
  intptr_t step;

  // Requests bytes from `start` at the rate that `passes` passes over an operand consume them.
  Lookahead(const void* start, int passes)
      : address(uintptr_t(start)), step((kCacheLine + passes - 1) / passes) {}

  ROLLOUT_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }

  // For a reader that takes `bytes` at once. It asks for each line only once.
  ROLLOUT_INLINE void advance_over(int bytes) {
    const uintptr_t end = address + bytes / kCacheLine * step;
    for (; address < end; address += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
    address = end;
  }
};

// The same for `MultiPanelReader`.
template <int Runs>
struct MultiPanelLookahead {
  Lookahead first;
  ptrdiff_t apart;

  ROLLOUT_INLINE void advance() {
    ROLLOUT_UNROLL
    for (int run = 1; run < Runs; ++run) {
      __builtin_prefetch(reinterpret_cast<const void*>(first.address + run * apart), 0, 2);
    }
    first.advance();
  }
};

template <int Rows, class Reader>
struct Tile {
  static constexpr int kVectors = Reader::kVectors;
  Floats sums[Rows][kVectors];

  template <class Function>
  ROLLOUT_INLINE void for_each(Function function) {
    ROLLOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      ROLLOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) function(sums[r][v], r, v);
    }
  }

  ROLLOUT_INLINE void clear() {
    for_each([](Floats& sum, int, int) { sum = Floats{}; });
  }

  // sums[r] += a[r * stride + k] * b[k] for k in [0, depth)
  template <class Ahead>
  ROLLOUT_INLINE void accumulate(const float* a, int64_t stride, const void* b, int depth,
                                 Ahead& lookahead, Reader reader = {}) {
    constexpr int kUnroll = 8;
    const char* row = static_cast<const char*>(b);
    const float* inputs[Rows];
    ROLLOUT_UNROLL
    for (int r = 0; r < Rows; ++r) inputs[r] = a + r * stride;
    Ahead ahead = lookahead;
    for (; depth >= kUnroll; depth -= kUnroll) {
      ROLLOUT_UNROLL
      for (int line = 0; line < kUnroll * Reader::kBytes / kCacheLine; ++line) ahead.advance();
      add_products<kUnroll>(inputs, row, reader);
    }
    for (; depth > 0; --depth) add_products<1>(inputs, row, reader);
    lookahead = ahead;
  }

  // sums[r] += *factor_of(r) * row
  template <class FactorOf>
  ROLLOUT_INLINE void add_step(FactorOf factor_of, const char* row, Reader reader) {
    Floats b[kVectors];
    reader.read(row, b);
    ROLLOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats factor = Reader::broadcast(factor_of(r));
      ROLLOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) Reader::add_product(sums[r][v], factor, b[v]);
    }
  }

 private:
  template <int Depth>
  ROLLOUT_INLINE void add_products(const float** inputs, const char*& row, Reader reader) {
    ROLLOUT_UNROLL
    for (int k = 0; k < Depth; ++k, row += Reader::kBytes) {
      add_step([&](int r) { return inputs[r] + k; }, row, reader);
    }
    ROLLOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      inputs[r] += Depth;
      // Hides the stride, or GCC keeps an offset for every (row, k) and spills them.
      asm("" : "+r"(inputs[r]));
    }
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

template <int Max, class Function>
ROLLOUT_INLINE void with_constant(int n, Function function) {
  if (n == Max) return function(Constant<Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(n, function);
}

// Calls function(Constant<height>, first row) for the fewest tiles that cover `rows`. Their heights
// are even, since a short last tile would wait on the latency of its few accumulators.
template <int MaxRows, class Function>
ROLLOUT_INLINE void for_each_tile(int rows, Function function) {
  const int tiles = ceil_div(rows, MaxRows), height = rows / tiles, taller = rows % tiles;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int count = height + (tile < taller);
    with_constant<MaxRows>(count, [&](auto constant) { function(constant, first); });
    first += count;
  }
}

}  // namespace
}  // namespace rollout
