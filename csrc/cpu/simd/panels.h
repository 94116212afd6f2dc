// What products of every type share: a tile of rows, and what becomes of its sums.
#pragma once

#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Two accumulators a row, beside two weight vectors, a broadcast and a mask.
constexpr int kMatmulRows = kLanes == 16 ? 12 : 6;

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

}  // namespace
}  // namespace rollout
