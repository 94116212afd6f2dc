// The order of a long sum, as rollout_engine/kernels/sum_tree.py defines it.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/kernel_table.h"

namespace rollout {

// A rank's part of the tree: one or more nodes of the same shape, each with a result of its own.
class SumTree {
 public:
  // `edges` has the start of each leaf among the rank's terms, and then the end of the last.
  // `fanouts` has the number of children at each depth below a node.
  SumTree(const std::vector<int>& edges, const std::vector<int>& fanouts);

  int terms() const { return leaves_.back().end; }
  int padded_terms() const { return padded_terms_; }
  int nodes() const { return leaves_.size() / leaves_of_node_; }
  Node node(int index) const { return {&leaves_[index * leaves_of_node_], leaves_of_node_}; }
  const std::vector<Leaf>& leaves() const { return leaves_; }

 private:
  std::vector<Leaf> leaves_;
  int leaves_of_node_ = 1, padded_terms_ = 0;
};

}  // namespace rollout
