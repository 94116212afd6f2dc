// The passes over panels of weights that products of every type are made of.
#pragma once

#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Two accumulators a row, beside two weight vectors, a broadcast and a mask.
constexpr int kMatmulRows = kLanes == 16 ? 12 : 6;
constexpr int kStreamedRows = 3, kStreamedPanels = 6;
constexpr int kLatencyBytes = 3072;  // all the lead that a single pass needs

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
__attribute__((noinline)) void multiply_tile(const float* x, int64_t stride, const void* panel,
                                             int depth, Lookahead& lookahead, Floats* sums) {
  Tile<Rows, Reader> tile;
  tile.clear();
  tile.accumulate(x, stride, panel, depth, lookahead);
  tile.for_each([&](Floats sum, int r, int v) { sums[2 * r + v] = sum; });
}

// A few rows are bound by memory, and the hardware prefetcher fetches more when it follows several
// streams. So take a short stretch of each panel in turn; software prefetches only get in its way.
// Sums the steps [begin, end) into sums[panel][row][vector].
template <int Rows, class Reader>
__attribute__((noinline)) void stream_steps(const Panels& weights, int first, int count,
                                            const float* x, int64_t stride, int begin, int end,
                                            Floats (*__restrict sums)[2 * Rows]) {
  constexpr int kStretch = Reader::kBytes == 2 * kLanes ? 16 : 8;
  memset(sums, 0, count * sizeof *sums);
  NoLookahead none;
  const auto add_stretch = [&](int k, int depth) __attribute__((always_inline)) {
    const char* data = weights.data + first * weights.panel_bytes + int64_t(k) * Reader::kBytes;
    for (int p = 0; p < count; ++p, data += weights.panel_bytes) {
      Tile<Rows, Reader> tile;
      tile.for_each([&](Floats& sum, int r, int v) { sum = sums[p][2 * r + v]; });
      tile.accumulate(x + k, stride, data, depth, none);
      tile.for_each([&](Floats sum, int r, int v) { sums[p][2 * r + v] = sum; });
    }
  };
  int k = begin;
  for (; k + kStretch <= end; k += kStretch) add_stretch(k, kStretch);
  if (k < end) add_stretch(k, end - k);
}

}  // namespace
}  // namespace rollout
