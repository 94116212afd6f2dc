// Products with packed weights, and the embedding lookup that reads the same panels.
#pragma once

#include "cpu/simd/block_product.h"
#include "cpu/simd/fp8_row.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/streaming.h"

namespace rollout {
namespace {

template <int Rows, int Count, class Reader>
void stream_panels(const Panels& weights, PanelSet panels, const float* x, int64_t stride,
                   float* y) {
  const char* data = start_of(weights, panels.first);
  TreeSums<Count * 2 * Rows>(weights, panels, Rows, [&](Leaf leaf, Floats* sums) {
    stream_steps<Rows, Count, Reader>(
        x + leaf.begin, stride, data + int64_t(leaf.begin) * Reader::kBytes,
        panels.step * weights.panel_bytes, leaf.end - leaf.begin, sums);
  }).finish(y);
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
  const int passes = ceil_div(rows, kMatmulRows / Runs), inputs = weights.inputs;
  const int64_t lead = passes == 1 ? kLatencyBytes : weights.panel_bytes;
  const int64_t apart = panels.step * weights.panel_bytes;
  MultiPanelLookahead<Runs> lookahead{{data + lead, passes}, apart};
  const MultiPanelReader<Reader, Runs> reader{{}, apart};
  for_each_tile<kMatmulRows / Runs>(rows, [&](auto height, int64_t first) {
    constexpr int kRows = decltype(height)::value;
    TreeSums<Runs * 2 * kRows>(weights, panels, kRows, [&](Leaf leaf, Floats* sums) {
      multiply_tile<kRows>(x + first * inputs + leaf.begin, inputs,
                           data + int64_t(leaf.begin) * Reader::kBytes, leaf.end - leaf.begin,
                           reader, lookahead, sums);
    }).finish(y + first * weights.result_stride);
  });
}

int panels_per_task(int rows) { return rows <= kStreamedRows ? streamed_panels(rows) : kMostRuns; }

void matmul(const Panels& weights, PanelSet panels, const float* x, int rows, float* y) {
  with_type(weights.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    if constexpr (kType == ElementType::kFp8) {
      BlockProduct<Fp8Row>(weights, x).multiply(panels, rows, y);
    } else if (rows > kStreamedRows) {
      with_constant<kMostRuns>(panels.count, [&](auto runs) {
        multiply_panels<PanelRow<kType>, decltype(runs)::value>(weights, panels, x, rows, y);
      });
    } else {
      with_streamed_shape(rows, panels.count, [&](auto height, auto count) {
        stream_panels<height.value, count.value, PanelRow<kType>>(weights, panels, x,
                                                                  weights.inputs, y);
      });
    }
  });
}

void embed(const Panels& weights, int token, float* y) {
  const char* data = weights.data + token / (2 * kLanes) * weights.panel_bytes;
  const int column = token % (2 * kLanes);
  with_type(weights.type, [&](auto type) {
    using Reader = PanelRow<decltype(type)::value>;
    for (int k = 0; k < weights.inputs; ++k) {
      Floats row[2];
      Reader::read(data + int64_t(k) * Reader::kBytes, row);
      y[k] = row[column / kLanes][column % kLanes];
    }
  });
}

}  // namespace
}  // namespace rollout
