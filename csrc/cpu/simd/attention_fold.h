// Attention over some of a row's keys, and how the results of consecutive splits are joined.
#pragma once

#include "cpu/simd/vector.h"

namespace rollout {
namespace {

constexpr float kNoPeak = -1e30f;  // finite, so that folding two empty results gives no NaN

// Among all of a row's query heads.
ROLLOUT_INLINE int first_head_of(const AttentionLayer& layer, const RowTile& tile, int kv_head) {
  return kv_head * (layer.heads / layer.kv_heads) + tile.first_head;
}

// A softmax that is not yet normalised, for each query of a tile. It is a view of `size()` floats.
struct PartialAttention {
  int queries, padded_dim;
  float* values;  // [query][padded_dim], weighted by exp(score - peak)
  float* peaks;
  float* totals;  // of the weights

  PartialAttention(const AttentionLayer& layer, const RowTile& tile, float* memory)
      : queries(tile.rows * tile.heads),
        padded_dim(round_up(layer.value_dim, kPageSize)),
        values(memory),
        peaks(memory ? values + queries * padded_dim : nullptr),
        totals(memory ? peaks + round_up(queries, kLanes) : nullptr) {}

  int64_t size() const { return queries * padded_dim + 2 * round_up(queries, kPageSize); }

  void clear() const {
    memset(values, 0, size() * sizeof(float));
    for (int q = 0; q < queries; ++q) peaks[q] = kNoPeak;
  }

  // Exact where either side has seen no key, since the other's factor is then 1.
  void fold(const PartialAttention& next) const {
    for (int first = 0; first < queries; first += kLanes) {
      const Floats peak = load(peaks + first), next_peak = load(next.peaks + first);
      const Floats higher = max(peak, next_peak);
      const Floats old = exp_nonpositive(peak - higher),
                   added = exp_nonpositive(next_peak - higher);
      store(peaks + first, higher);
      store(totals + first, fma(load(totals + first), old, load(next.totals + first) * added));
      for (int lane = 0; lane < min(kLanes, queries - first); ++lane) {
        const int start = (first + lane) * padded_dim;
        for (int i = start; i < start + padded_dim; i += kLanes) {
          store(values + i,
                fma(load(values + i), splat(old[lane]), load(next.values + i) * added[lane]));
        }
      }
    }
  }

  void write_normalised(const AttentionLayer& layer, const RowTile& tile, int kv_head,
                        float* y) const {
    const int first_head = first_head_of(layer, tile, kv_head), dim = layer.value_dim;
    for (int q = 0; q < queries; ++q) {
      const int64_t row = tile.first_row + q / tile.heads;
      float* out = y + (row * layer.heads + first_head + q % tile.heads) * dim;
      const float scale = 1 / totals[q];
      for (int d = 0; d < dim; ++d) out[d] = values[q * padded_dim + d] * scale;
    }
  }
};

int64_t partial_size(const AttentionLayer& layer, const RowTile& tile) {
  return PartialAttention(layer, tile, nullptr).size();
}

void fold_partials(const AttentionLayer& layer, const RowTile& tile, int kv_head, float* partials,
                   int count, float* y) {
  const PartialAttention folded(layer, tile, partials);
  for (int i = 1; i < count; ++i) folded.fold({layer, tile, partials + i * folded.size()});
  folded.write_normalised(layer, tile, kv_head, y);
}

}  // namespace
}  // namespace rollout
