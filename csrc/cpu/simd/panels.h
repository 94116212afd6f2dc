// What products of every type share: a tile of rows, and what becomes of its sums.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Two accumulators a row, beside two weight vectors, a broadcast and a mask.
constexpr int kMatmulRows = kAccumulators / 2;

ROLLOUT_INLINE int panel_at(PanelSet panels, int index) {
  return panels.first + index * panels.step;
}

ROLLOUT_INLINE const char* start_of(const Panels& weights, int panel) {
  return weights.data + panel * weights.panel_bytes;
}

// Applies the gate to a finished tile, and writes the columns that exist.
void finish_tile(const Panels& weights, int panel, const Floats* sums, int rows, float* y) {
  const Epilogue epilogue = weights.epilogue;
  const int first = panel * (is_gated(epilogue) ? kLanes : 2 * kLanes);
  const int columns = weights.outputs - first;
  y += first;
  if (epilogue == Epilogue::kHalves) {
    for (int r = 0; r < rows; ++r, y += weights.result_stride) {
      store_some(y, sums[2 * r], columns);
      store_some(y + weights.outputs, sums[2 * r + 1], columns);
    }
    return;
  }
  for (int r = 0; r < rows; ++r, y += weights.result_stride) {
    const Floats left = sums[2 * r], right = sums[2 * r + 1];
    store_some(y, is_gated(epilogue) ? gated(epilogue, left, right) : left, columns);
    if (!is_gated(epilogue) && columns > kLanes) store_some(y + kLanes, right, columns - kLanes);
  }
}

// Adds up a product's leaves in the order of its tree, for a tile of [panel][row][2] sums.
// `Count` is that of the panels, and `sum_leaf(leaf, sums)` computes one leaf.
template <int Count, int MostRows>
class TreeSums {
 public:
  template <class SumLeaf>
  ROLLOUT_INLINE TreeSums(const Panels& weights, PanelSet panels, int rows, SumLeaf sum_leaf)
      : weights_(weights), panels_(panels), rows_(rows) {
    const int count = Count * rows * 2;
    for (int index = 0, top = 0; index < weights.node.count; ++index, ++top) {
      const Leaf leaf = weights.node.leaves[index];
      sum_leaf(leaf, stack_[top]);
      if (index == 0 && weights.bias) add_bias();
      for (int n = leaf.additions; n > 0; --n, --top) {
        for (int i = 0; i < count; ++i) stack_[top - 1][i] += stack_[top][i];
      }
    }
  }

  // `y` is the tile's first row of results.
  ROLLOUT_INLINE void finish(float* y) const {
    for (int p = 0; p < Count; ++p) {
      finish_tile(weights_, panel_at(panels_, p), stack_[0] + p * 2 * rows_, rows_, y);
    }
  }

 private:
  void add_bias() {
    for (int p = 0; p < Count; ++p) {
      const float* bias = weights_.bias + panel_at(panels_, p) * 2 * kLanes;
      for (int i = 0; i < 2 * rows_; ++i)
        stack_[0][2 * p * rows_ + i] += load(bias + i % 2 * kLanes);
    }
  }

  const Panels& weights_;
  const PanelSet panels_;
  const int rows_;
  Floats stack_[kMostPendingSums][Count * MostRows * 2];
};

}  // namespace
}  // namespace rollout
