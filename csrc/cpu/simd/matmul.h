// Products with packed weights, and the embedding lookup that reads the same panels.
#pragma once

#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Two accumulators a row, beside two weight vectors, a broadcast and a mask.
constexpr int kMatmulRows = kLanes == 16 ? 12 : 6;
// A single pass is bound by memory: look just far enough ahead to cover its latency.
constexpr int kStreamingDistance = 3072;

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

void matmul(const Panels& weights, int panel, const float* x, int rows, float* y) {
  const char* data = weights.data + panel * weights.panel_bytes;
  const int passes = ceil_div(rows, kMatmulRows);
  Lookahead lookahead(data, passes == 1 ? kStreamingDistance : weights.panel_bytes, passes);
  with_reader(weights.type, [&](auto reader) {
    for_each_tile<kMatmulRows>(rows, [&](auto height, int64_t first) {
      constexpr int kRows = decltype(height)::value;
      Floats sums[2 * kRows];
      multiply_tile<kRows, decltype(reader)>(x + first * weights.inputs, weights.inputs, data,
                                             lookahead, sums);
      finish_tile(weights, panel, sums, kRows, y + first * weights.outputs);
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
