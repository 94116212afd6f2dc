#include "cpu/lora_products.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {
namespace {

// Both are whole pairs of strips on every instruction set.
constexpr int kShrinkBlock = 32, kExpandBlock = 384;

Strips some_of(const Strips& strips, int first, int count) {
  return {strips.data + int64_t(first) * strips.depth, std::min(count, strips.outputs - first),
          strips.depth};
}

}  // namespace

LoraProducts::LoraProducts(const LoraPool& pool, int site, int first_matrix)
    : pool_(pool), site_(pool.site(site)), first_matrix_(first_matrix), rank_(site_.rank) {
  require(first_matrix >= 0 && first_matrix < site_.matrices, "the site has no such matrix");
  for (int part = 0; part < int(site_.parts.size()); ++part) {
    const int size = site_.parts[part];
    for (int first = 0; first < rank_; first += kShrinkBlock) {
      shrink_blocks_.push_back(
          {part, first, std::min(kShrinkBlock, rank_ - first), int64_t(part) * rank_ + first});
    }
    for (int first = 0; rank_ && first < size; first += kExpandBlock) {
      expand_blocks_.push_back(
          {part, first, std::min(kExpandBlock, size - first), outputs_ + first});
    }
    outputs_ += size;
  }
}

void LoraProducts::check_rank() const {
  require(rank_ == site_.rank, "the adapters' ranks have grown since the program was recorded");
}

const LoraFactors* LoraProducts::factors_of(const LoraRows::Run& run, const Block& block) const {
  const LoraFactors* parts = pool_.factors(run.slot, site_, first_matrix_ + run.matrix);
  return parts && parts[block.part].a.data ? parts + block.part : nullptr;
}

void LoraProducts::shrink(Team& team, const LoraRows& rows, float* x, float* shrunk) const {
  const SumTree& tree = site_.tree;
  const int64_t blocks = shrink_blocks_.size(), stride = tree.nodes() * node_size();
  team.for_each(rows.runs.size() * blocks, [&](int64_t task) {
    const LoraRows::Run& run = rows.runs[task / blocks];
    const Block& block = shrink_blocks_[task % blocks];
    const LoraFactors* factors = factors_of(run, block);
    const int rank = factors ? factors->a.outputs : 0;
    for (int node = 0; node < tree.nodes(); ++node) {
      const ScatteredRows y{shrunk + node * node_size() + block.column, stride,
                            &rows.outputs[run.first]};
      for (int r = 0; rank < block.first + block.count && r < run.count; ++r) {
        std::fill_n(y.data + y.indices[r] * stride, block.count, 0.f);
      }
      if (rank <= block.first) continue;
      pool_.device().kernels().lora_shrink(
          some_of(factors->a, block.first, block.count), tree.node(node),
          {x, tree.terms(), &rows.inputs[run.first]}, run.count, y);
    }
  });
}

void LoraProducts::expand(Team& team, const LoraRows& rows, float* shrunk, float* y) const {
  const int64_t blocks = expand_blocks_.size();
  team.for_each(rows.runs.size() * blocks, [&](int64_t task) {
    const LoraRows::Run& run = rows.runs[task / blocks];
    const Block& block = expand_blocks_[task % blocks];
    const LoraFactors* factors = factors_of(run, block);
    if (!factors) return;
    const int32_t* indices = &rows.outputs[run.first];
    pool_.device().kernels().lora_expand(some_of(factors->b, block.first, block.count),
                                         factors->scale,
                                         {shrunk + block.part * rank_, node_size(), indices},
                                         run.count, {y + block.column, outputs_, indices});
  });
}

}  // namespace rollout
