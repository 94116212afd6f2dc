// Products with packed weights, and the embedding lookup that reads the same panels.
#pragma once

#include "cpu/simd/block_product.h"
#include "cpu/simd/fp8_row.h"
#include "cpu/simd/panels.h"

namespace rollout {
namespace {

constexpr int kStreamedRows = 3, kStreamedPanels = 6;

// A few rows are bound by memory, and the hardware prefetcher fetches more when it follows several
// streams. So take a short stretch of each panel in turn; software prefetches only get in its way.
template <int Rows, class Reader>
__attribute__((noinline)) void stream_panels(const Panels& weights, int first, int count,
                                             const float* x, float* y) {
  constexpr int kStretch = 8;
  NoLookahead none;
  const auto add_stretch = [&](int k, int depth, Floats* sums) __attribute__((always_inline)) {
    const char* data = weights.data + first * weights.panel_bytes + int64_t(k) * Reader::kBytes;
    for (int p = 0; p < count; ++p, data += weights.panel_bytes, sums += 2 * Rows) {
      Tile<Rows, Reader> tile;
      tile.for_each([&](Floats& sum, int r, int v) { sum = sums[2 * r + v]; });
      tile.accumulate(x + k, weights.inputs, data, depth, none);
      tile.for_each([&](Floats sum, int r, int v) { sums[2 * r + v] = sum; });
    }
  };
  constexpr int kSums = kStreamedPanels * 2 * Rows;
  const TreeSums<kSums> tree(weights, first, count, Rows, [&](Leaf leaf, Floats* sums) {
    for (int i = 0; i < kSums; ++i) sums[i] = Floats{};
    int k = leaf.begin;
    for (; k + kStretch <= leaf.end; k += kStretch) add_stretch(k, kStretch, sums);
    if (k < leaf.end) add_stretch(k, leaf.end - k, sums);
  });
  for (int p = 0; p < count; ++p)
    finish_tile(weights, first + p, tree.result() + p * 2 * Rows, Rows, y);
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
void multiply_panels(const Panels& weights, int panel, const float* x, int rows, float* y) {
  const char* data = weights.data + panel * weights.panel_bytes;
  constexpr int kLatencyBytes = 3072;  // all the lead that a single pass needs
  const int passes = ceil_div(rows, kMatmulRows / Runs), inputs = weights.inputs;
  const int64_t lead = passes == 1 ? kLatencyBytes : Runs * weights.panel_bytes;
  MultiPanelLookahead<Runs> lookahead{{data + lead, passes}, weights.panel_bytes};
  const MultiPanelReader<Reader, Runs> reader{{}, weights.panel_bytes};
  for_each_tile<kMatmulRows / Runs>(rows, [&](auto height, int64_t first) {
    constexpr int kRows = decltype(height)::value;
    const TreeSums<Runs * 2 * kRows> tree(
        weights, panel, Runs, kRows, [&](Leaf leaf, Floats* sums) {
          multiply_tile<kRows>(x + first * inputs + leaf.begin, inputs,
                               data + int64_t(leaf.begin) * Reader::kBytes, leaf.end - leaf.begin,
                               reader, lookahead, sums);
        });
    for (int run = 0; run < Runs; ++run) {
      finish_tile(weights, panel + run, tree.result() + run * 2 * kRows, kRows,
                  y + first * weights.result_stride);
    }
  });
}

int panels_per_task(int rows) { return rows <= kStreamedRows ? kStreamedPanels : kMostRuns; }

void matmul(const Panels& weights, int first, int count, const float* x, int rows, float* y) {
  with_type(weights.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    if constexpr (kType == ElementType::kFp8) {
      const BlockProduct<Fp8Row> product(weights, x);
      for (int panel = first; panel < first + count; ++panel) product.multiply(panel, rows, y);
    } else if (rows > kStreamedRows) {
      with_constant<kMostRuns>(count, [&](auto runs) {
        multiply_panels<PanelRow<kType>, decltype(runs)::value>(weights, first, x, rows, y);
      });
    } else {
      with_constant<kStreamedRows>(rows, [&](auto height) {
        stream_panels<decltype(height)::value, PanelRow<kType>>(weights, first, count, x, y);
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
