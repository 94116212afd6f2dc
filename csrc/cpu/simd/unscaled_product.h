// Products whose weights have no scales, so that a tile sums a whole leaf in its registers.
#pragma once

#include "cpu/simd/streaming.h"

namespace rollout {
namespace {

// The first step of a leaf, and how many it has.
struct Steps {
  int64_t first;
  int count;
};

template <class Reader>
ROLLOUT_INLINE Steps steps_of(Leaf leaf) {
  if (Reader::kInputs == 1) return {leaf.begin, leaf.end - leaf.begin};
  return {leaf.padded_begin / 2, int(ceil_div(leaf.end - leaf.begin, 2))};  // see Bfloat16Row
}

template <int Rows, int Count, class Reader>
void stream_panels(const Panels& weights, PanelSet panels, const float* x, float* y) {
  const char* data = start_of(weights, panels.first);
  const auto sum_leaf = [&](Leaf leaf, Floats* sums) {
    const Steps steps = steps_of<Reader>(leaf);
    stream_steps<Rows, Count, Reader>(x + steps.first, weights.operand_stride,
                                      data + steps.first * Reader::kBytes,
                                      panels.step * weights.panel_bytes, steps.count, sums);
  };
  TreeSums<Count, Rows>(weights, panels, Rows, sum_leaf).finish(y);
}

// `sums` is [panel][row][2]. Not inlined, so that the register allocator sees this loop alone.
template <int Rows, class Reader, class Ahead>
__attribute__((noinline)) void multiply_tile(const float* x, int64_t stride, const void* weights,
                                             int depth, Reader reader, Ahead& lookahead,
                                             Floats* sums) {
  Tile<Rows, Reader> tile;
  tile.clear();
  tile.accumulate(x, stride, weights, depth, lookahead, reader);
  tile.for_each([&](Floats sum, int r, int v) { sums[2 * (v / 2 * Rows + r) + v % 2] = sum; });
}

// Many rows are bound by arithmetic: they pass over `Runs` panels while the next are fetched.
template <class Reader, int Runs>
void multiply_panels(const Panels& weights, PanelSet panels, const float* x, int rows, float* y) {
  const char* data = start_of(weights, panels.first);
  constexpr int kLatencyBytes = 3072;  // all the lead that a single pass needs
  const int passes = ceil_div(rows, kMatmulRows / Runs);
  const int64_t lead = passes == 1 ? kLatencyBytes : weights.panel_bytes;
  const int64_t apart = panels.step * weights.panel_bytes, stride = weights.operand_stride;
  MultiPanelLookahead<Runs> lookahead{{data + lead, passes}, apart};
  const MultiPanelReader<Reader, Runs> reader{{}, apart};
  for_each_tile<kMatmulRows / Runs>(rows, [&](auto height, int64_t first) {
    constexpr int kRows = decltype(height)::value;
    const auto sum_leaf = [&](Leaf leaf, Floats* sums) {
      const Steps steps = steps_of<Reader>(leaf);
      multiply_tile<kRows>(x + first * stride + steps.first, stride,
                           data + steps.first * Reader::kBytes, steps.count, reader, lookahead,
                           sums);
    };
    TreeSums<Runs, kRows>(weights, panels, kRows, sum_leaf)
        .finish(y + first * weights.result_stride);
  });
}

template <class Reader>
void multiply_unscaled(const Panels& weights, PanelSet panels, const float* x, int rows, float* y) {
  if (rows <= kStreamedRows) {
    return with_streamed_shape(rows, panels.count, [&](auto height, auto count) {
      stream_panels<decltype(height)::value, decltype(count)::value, Reader>(weights, panels, x, y);
    });
  }
  with_constant<kMostRuns>(panels.count, [&](auto runs) {
    multiply_panels<Reader, decltype(runs)::value>(weights, panels, x, rows, y);
  });
}

}  // namespace
}  // namespace rollout
