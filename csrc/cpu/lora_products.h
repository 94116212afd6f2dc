// The adapters' products for one site, cut into tasks that threads may take in any order.
#pragma once

#include <vector>

#include "cpu/lora_pool.h"

namespace rollout {

class LoraProducts {
 public:
  // A run of rows counts its matrix from `first_matrix`.
  LoraProducts(const LoraPool& pool, int site, int first_matrix);

  const LoraPool& pool() const { return pool_; }
  const LoraSite& site() const { return site_; }
  int64_t outputs() const { return outputs_; }
  // The floats of one node of a shrunk row. Every part has room for the site's rank.
  int64_t node_size() const { return site_.parts.size() * rank_; }
  void check_rank() const;

  // Writes the tree's nodes side by side, with zeros wherever a row's adapter has no factors.
  void shrink(Team& team, const LoraRows& rows, float* x, float* shrunk) const;
  // Adds to the rows of `y` that have factors, and leaves the others' bits. `shrunk` has one node.
  void expand(Team& team, const LoraRows& rows, float* shrunk, float* y) const;

 private:
  // A task's share of the outputs of one part's factor.
  struct Block {
    int part, first, count;
    int64_t column;  // of the result
  };

  const LoraFactors* factors_of(const LoraRows::Run& run, const Block& block) const;

  const LoraPool& pool_;
  const LoraSite& site_;
  int first_matrix_, rank_;
  int64_t outputs_ = 0;
  std::vector<Block> shrink_blocks_, expand_blocks_;
};

}  // namespace rollout
