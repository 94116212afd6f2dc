// The one micro-kernel: a tile of accumulators, each summing its products in the order of k.
//
// An accumulator never meets another row's data, so the shape of a tile changes speed and nothing
// else. Matrix products and both halves of attention are batch-invariant for this reason.
#pragma once

#include "cpu/simd/vector.h"

namespace rollout {
namespace {

// Readers widen one row of the right-hand operand to fp32, in registers.
template <int Count>
struct Float32Row {
  static constexpr int kVectors = Count, kBytes = Count * kLanes * 4;
  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    ROLLOUT_UNROLL
    for (int v = 0; v < Count; ++v) out[v] = load(row + v * sizeof(Floats));
  }
};

struct BFloat16Row {
  static constexpr int kVectors = 2, kBytes = 2 * kLanes * 2;
  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    const Words pairs = load<Words>(row);
    out[0] = Floats(pairs << 16);
    out[1] = Floats(pairs & 0xffff0000u);
  }
};

struct Float16Row {
  static constexpr int kVectors = 2, kBytes = 2 * kLanes * 2;
  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    out[0] = load_float16(row);
    out[1] = load_float16(row + kBytes / 2);
  }
};

// Memory that is wanted soon, requested a little at a time so that it arrives under the arithmetic.
struct Lookahead {
  uintptr_t address;  // an integer, because it may run past the end of a buffer
  intptr_t step;

  // Requests bytes from `start` at the rate that `passes` passes over an operand consume them.
  Lookahead(const void* start, intptr_t offset, int passes)
      : address(uintptr_t(start) + offset), step((kCacheLine + passes - 1) / passes) {}

  ROLLOUT_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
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
  ROLLOUT_INLINE void accumulate(const float* a, int64_t stride, const void* b, int depth,
                                 Lookahead& lookahead) {
    constexpr int kUnroll = 4;
    const char* row = static_cast<const char*>(b);
    Lookahead ahead = lookahead;
    for (; depth >= kUnroll; depth -= kUnroll, a += kUnroll, row += kUnroll * Reader::kBytes) {
      ROLLOUT_UNROLL
      for (int line = 0; line < kUnroll * Reader::kBytes / kCacheLine; ++line) ahead.advance();
      ROLLOUT_UNROLL
      for (int k = 0; k < kUnroll; ++k) add_products(a + k, stride, row + k * Reader::kBytes);
    }
    for (; depth > 0; --depth, ++a, row += Reader::kBytes) add_products(a, stride, row);
    lookahead = ahead;
  }

 private:
  ROLLOUT_INLINE void add_products(const float* a, int64_t stride, const char* row) {
    Floats b[kVectors];
    Reader::read(row, b);
    ROLLOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat(a[r * stride]);
      ROLLOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(factor, b[v], sums[r][v]);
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
