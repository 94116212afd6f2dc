// Products with packed weights, and the embedding lookup that reads the same panels.
#pragma once

#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Two accumulators a row, beside two weight vectors, a broadcast and a mask.
constexpr int kMatmulRows = kLanes == 16 ? 12 : 6;
constexpr int kStreamedRows = 3, kStreamedPanels = 6;

ROLLOUT_INLINE Floats silu(Floats x) {
  const Floats decay = exp_nonpositive(x < 0 ? x : -x);
  return (x < 0 ? x * decay : x) / (decay + 1.f);
}

// Adds the bias to a finished tile, applies the gate, and writes the columns that exist.
void finish_tile(const Panels& weights, int panel, const Floats* sums, int rows, float* y) {
  const int first = panel * (weights.gated ? kLanes : 2 * kLanes);
  const int columns = weights.outputs - first;
  Floats bias[2] = {};
  if (weights.bias) memcpy(bias, weights.bias + panel * 2 * kLanes, sizeof bias);
  y += first;
  for (int r = 0; r < rows; ++r, y += weights.outputs) {
    const Floats left = sums[2 * r] + bias[0], right = sums[2 * r + 1] + bias[1];
    store_some(y, weights.gated ? silu(left) * right : left, columns);
    if (!weights.gated && columns > kLanes) store_some(y + kLanes, right, columns - kLanes);
  }
}

// Not inlined, so that the register allocator sees this loop alone.
template <int Rows, class Reader>
__attribute__((noinline)) void multiply_tile(const float* x, int inputs, const char* panel,
                                             Lookahead& lookahead, Floats* sums) {
  Tile<Rows, Reader> tile;
  tile.clear();
  tile.accumulate(x, inputs, panel, inputs, lookahead);
  tile.for_each([&](Floats sum, int r, int v) { sums[2 * r + v] = sum; });
}

// A few rows are bound by memory, and the hardware prefetcher fetches more when it follows several
// streams. So take a short stretch of each panel in turn; software prefetches only get in its way.
template <int Rows, class Reader>
__attribute__((noinline)) void stream_panels(const Panels& weights, int first, int count,
                                             const float* x, float* y) {
  constexpr int kStretch = 8;
  Floats sums[kStreamedPanels][2 * Rows] = {};
  NoLookahead none;
  const auto add_stretch = [&](int k, int depth) __attribute__((always_inline)) {
    const char* data = weights.data + first * weights.panel_bytes + int64_t(k) * Reader::kBytes;
    for (int p = 0; p < count; ++p, data += weights.panel_bytes) {
      Tile<Rows, Reader> tile;
      tile.for_each([&](Floats& sum, int r, int v) { sum = sums[p][2 * r + v]; });
      tile.accumulate(x + k, weights.inputs, data, depth, none);
      tile.for_each([&](Floats sum, int r, int v) { sums[p][2 * r + v] = sum; });
    }
  };
  int k = 0;
  for (; k + kStretch <= weights.inputs; k += kStretch) add_stretch(k, kStretch);
  add_stretch(k, weights.inputs - k);
  for (int p = 0; p < count; ++p) finish_tile(weights, first + p, sums[p], Rows, y);
}

template <class Function>
ROLLOUT_INLINE void with_reader(WeightType type, Function function) {
  switch (type) {
    case WeightType::kFloat32:
      return function(Float32Row<2>{});
    case WeightType::kBFloat16:
      return function(BFloat16Row{});
    case WeightType::kFloat16:
      return function(Float16Row{});
  }
}

// Many rows are bound by arithmetic: they pass over one panel while the next one is fetched.
template <class Reader>
void multiply_panel(const Panels& weights, int panel, const float* x, int rows, float* y) {
  const char* data = weights.data + panel * weights.panel_bytes;
  constexpr int kLatencyBytes = 3072;  // all the lead that a single pass needs
  const int passes = ceil_div(rows, kMatmulRows);
  Lookahead lookahead(data + (passes == 1 ? kLatencyBytes : weights.panel_bytes), passes);
  for_each_tile<kMatmulRows>(rows, [&](auto height, int64_t first) {
    constexpr int kRows = decltype(height)::value;
    Floats sums[2 * kRows];
    multiply_tile<kRows, Reader>(x + first * weights.inputs, weights.inputs, data, lookahead, sums);
    finish_tile(weights, panel, sums, kRows, y + first * weights.outputs);
  });
}

int panels_per_task(int rows) { return rows <= kStreamedRows ? kStreamedPanels : 1; }

void matmul(const Panels& weights, int first, int count, const float* x, int rows, float* y) {
  with_reader(weights.type, [&](auto reader) {
    using Reader = decltype(reader);
    if (rows > kStreamedRows) return multiply_panel<Reader>(weights, first, x, rows, y);
    with_constant<kStreamedRows>(rows, [&](auto height) {
      stream_panels<decltype(height)::value, Reader>(weights, first, count, x, y);
    });
  });
}

void embed(const Panels& weights, int token, float* y) {
  const char* data = weights.data + token / (2 * kLanes) * weights.panel_bytes;
  const int column = token % (2 * kLanes);
  with_reader(weights.type, [&](auto reader) {
    for (int k = 0; k < weights.inputs; ++k) {
      Floats row[2];
      reader.read(data + int64_t(k) * reader.kBytes, row);
      y[k] = row[column / kLanes][column % kLanes];
    }
  });
}

}  // namespace
}  // namespace rollout
