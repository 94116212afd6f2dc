// The two products of a LoRA adapter, on rows that may lie anywhere in a batch.
#pragma once

#include "cpu/simd/panels.h"
#include "cpu/simd/transpose.h"

namespace rollout {
namespace {

constexpr int kLoraRows = kMatmulRows < 8 ? kMatmulRows : 8;  // each needs a register for its place

template <int Count>
using StripReader = MultiPanelReader<PlainRow<ElementType::kFloat32, 1>, Count>;

void pack_strips(const float* source, int outputs, int depth, float* strips) {
  for (int64_t first = 0; first < outputs; first += kLanes, strips += int64_t(depth) * kLanes) {
    for (int k = 0; k < depth; k += kLanes) {
      Words square[kLanes];
      ROLLOUT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const bool exists = first + i < outputs;
        square[i] =
            exists ? Words(load_some(source + (first + i) * depth + k, depth - k)) : Words{};
      }
      transpose(square);
      ROLLOUT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (k + i < depth) store(strips + int64_t(k + i) * kLanes, Floats(square[i]));
      }
    }
  }
}

// The sums over [begin, end) of factor_of(row, k) times `Count` strips, from the output `first` on.
template <int Rows, int Count, class FactorOf>
ROLLOUT_INLINE auto multiply_strips(const Strips& strips, int64_t first, int64_t begin, int64_t end,
                                    FactorOf factor_of) {
  constexpr int kLeadBytes = 4096;  // with many adapters in a batch, each comes from memory
  const StripReader<Count> reader{{}, strips.depth * ptrdiff_t(sizeof(Floats))};
  auto* row = reinterpret_cast<const char*>(strips.data + first * strips.depth + begin * kLanes);
  Tile<Rows, StripReader<Count>> tile;
  tile.clear();
  for (int64_t k = begin; k < end; ++k, row += sizeof(Floats)) {
    ROLLOUT_UNROLL
    for (int v = 0; v < Count; ++v) __builtin_prefetch(row + v * reader.apart + kLeadBytes);
    tile.add_step([&](int r) { return factor_of(r, k); }, row, reader);
  }
  return tile;
}

// Calls function(Constant<strips>, first output) for two strips at a time, and for an odd last one.
template <class Function>
ROLLOUT_INLINE void for_each_strip_pair(const Strips& strips, Function function) {
  int first = 0;
  for (; first + kLanes < strips.outputs; first += 2 * kLanes) function(Constant<2>{}, first);
  if (first < strips.outputs) function(Constant<1>{}, first);
}

// `sums` is [row][strip]. Not inlined, so that the register allocator sees this loop alone.
template <int Rows, int Count>
__attribute__((noinline)) void shrink_leaf(const Strips& a, int first, Leaf leaf,
                                           const ScatteredRows& x, Floats* sums) {
  const float* inputs[Rows];
  for (int r = 0; r < Rows; ++r) inputs[r] = x.data + x.indices[r] * x.stride;
  multiply_strips<Rows, Count>(a, first, leaf.begin, leaf.end, [&](int r, int64_t k) {
    return inputs[r] + k;
  }).for_each([&](Floats sum, int r, int v) { sums[r * Count + v] = sum; });
}

void lora_shrink(const Strips& a, Node node, ScatteredRows x, int rows, ScatteredRows y) {
  for_each_tile<kLoraRows>(rows, [&](auto height, int row) {
    for_each_strip_pair(a, [&](auto count, int first) {
      constexpr int kRows = decltype(height)::value, kCount = decltype(count)::value;
      const ScatteredRows inputs{x.data, x.stride, x.indices + row};
      Floats stack[kMostPendingSums][kRows * kCount];
      for (int index = 0, top = 0; index < node.count; ++index, ++top) {
        shrink_leaf<kRows, kCount>(a, first, node.leaves[index], inputs, stack[top]);
        for (int n = node.leaves[index].additions; n > 0; --n, --top) {
          for (int i = 0; i < kRows * kCount; ++i) stack[top - 1][i] += stack[top][i];
        }
      }
      for (int i = 0; i < kRows * kCount; ++i) {
        const int column = first + i % kCount * kLanes;
        float* result = y.data + y.indices[row + i / kCount] * y.stride + column;
        store_some(result, stack[0][i], a.outputs - column);
      }
    });
  });
}

// Only the last vector of a row can be short, so that case stays out of the tiles' code.
__attribute__((noinline)) void add_scaled_lanes(Floats sum, float scale, int count, float* y) {
  store_some(y, fma(sum, splat(scale), load_some(y, count)), count);
}

template <int Rows>
__attribute__((noinline)) void expand_rows(const Strips b, float scale, ScatteredRows shrunk,
                                           ScatteredRows y) {
  float factors[kMaxRank][Rows], *results[Rows];
  for (int r = 0; r < Rows; ++r) {
    const float* source = shrunk.data + shrunk.indices[r] * shrunk.stride;
    for (int k = 0; k < b.depth; ++k) factors[k][r] = source[k];
    results[r] = y.data + y.indices[r] * y.stride;
  }
  for_each_strip_pair(b, [&](auto count, int first) __attribute__((always_inline)) {
    constexpr int kCount = decltype(count)::value;
    auto tile = multiply_strips<Rows, kCount>(b, first, 0, b.depth,
                                              [&](int r, int64_t k) { return &factors[k][r]; });
    if (first + kCount * kLanes <= b.outputs) {
      return tile.for_each([&](Floats sum, int r, int v) {
        float* result = results[r] + first + v * kLanes;
        store(result, fma(sum, splat(scale), load(result)));
      });
    }
    tile.for_each([&](Floats sum, int r, int v) {
      const int column = first + v * kLanes;
      add_scaled_lanes(sum, scale, b.outputs - column, results[r] + column);
    });
  });
}

void lora_expand(const Strips& b, float scale, ScatteredRows shrunk, int rows, ScatteredRows y) {
  for_each_tile<kLoraRows>(rows, [&](auto height, int row) {
    expand_rows<decltype(height)::value>(b, scale,
                                         {shrunk.data, shrunk.stride, shrunk.indices + row},
                                         {y.data, y.stride, y.indices + row});
  });
}

}  // namespace
}  // namespace rollout
