#include "cpu/sum_tree.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {

SumTree::SumTree(const std::vector<int>& edges, const std::vector<int>& fanouts) {
  require(edges.size() >= 2 && edges[0] == 0 && std::is_sorted(edges.begin(), edges.end()),
          "the edges of a tree's leaves must rise from 0");
  require(fanouts.size() < kMostPendingSums, "the tree is too deep");
  const int count = edges.size() - 1;
  for (int fanout : fanouts) {
    require(fanout >= 2 && count / leaves_of_node_ % fanout == 0, "the leaves are not whole nodes");
    leaves_of_node_ *= fanout;
  }
  for (int leaf = 0; leaf < count; ++leaf) {
    // Every child but the first is added to those before it. The last one completes its parent,
    // which is a child in turn.
    int additions = 0, place = leaf;
    for (auto fanout = fanouts.rbegin(); fanout != fanouts.rend(); place /= *fanout++) {
      const int child = place % *fanout;
      additions += child > 0;
      if (child < *fanout - 1) break;
    }
    leaves_.push_back({edges[leaf], edges[leaf + 1], additions, padded_terms_});
    padded_terms_ += round_up(edges[leaf + 1] - edges[leaf], kBfloat16Run);
  }
}

}  // namespace rollout
