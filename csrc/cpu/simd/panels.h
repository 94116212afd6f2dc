// What products of every type share: a tile of rows, and what becomes of its sums.
#pragma once

#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Two accumulators a row, beside two weight vectors, a broadcast and a mask.
constexpr int kMatmulRows = kAccumulators / 2;

ROLLOUT_INLINE Floats silu(Floats x) {
  const Floats decay = exp_nonpositive(x < 0 ? x : -x);
  return (x < 0 ? x * decay : x) / (decay + 1.f);
}

// Adds up a product's leaves in the order of its tree, for a tile of [panel][row][2] sums.
// `sum_leaf(leaf, sums)` computes one leaf.
template <int MostSums>
class TreeSums {
 public:
  template <class SumLeaf>
  ROLLOUT_INLINE TreeSums(const Panels& weights, int first_panel, int panels, int rows,
                          SumLeaf sum_leaf) {
    const int count = panels * rows * 2;
    for (int index = 0, top = 0; index < weights.node.count; ++index, ++top) {
      const Leaf leaf = weights.node.leaves[index];
      sum_leaf(leaf, stack_[top]);
      if (index == 0 && weights.bias)
        add_bias(weights.bias + first_panel * 2 * kLanes, panels, rows);
      for (int n = leaf.additions; n > 0; --n, --top) {
        for (int i = 0; i < count; ++i) stack_[top - 1][i] += stack_[top][i];
      }
    }
  }

  const Floats* result() const { return stack_[0]; }

 private:
  void add_bias(const float* bias, int panels, int rows) {
    for (int panel = 0; panel < panels; ++panel, bias += 2 * kLanes) {
      for (int i = 0; i < 2 * rows; ++i)
        stack_[0][2 * panel * rows + i] += load(bias + i % 2 * kLanes);
    }
  }

  Floats stack_[kMostPendingSums][MostSums];
};

// Applies the gate to a finished tile, and writes the columns that exist.
void finish_tile(const Panels& weights, int panel, const Floats* sums, int rows, float* y) {
  const int first = panel * (weights.gated ? kLanes : 2 * kLanes);
  const int columns = weights.outputs - first;
  y += first;
  for (int r = 0; r < rows; ++r, y += weights.result_stride) {
    const Floats left = sums[2 * r], right = sums[2 * r + 1];
    store_some(y, weights.gated ? silu(left) * right : left, columns);
    if (!weights.gated && columns > kLanes) store_some(y + kLanes, right, columns - kLanes);
  }
}

}  // namespace
}  // namespace rollout
