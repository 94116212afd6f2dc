#include "cpu/attention_backward.h"

#include <algorithm>
#include <memory>

#include "cpu/check.h"
#include "cpu/mrope.h"

namespace rollout {

AttentionBackward::AttentionBackward(Device& device, ElementType type, const HeadShape& shape,
                                     Grid<float> rotary, Span<int32_t> positions)
    : device_(device),
      rotary_(rotary),
      layer_(shape.layer(type, rotary)),
      positions_(positions.begin(), positions.end()) {
  require(rotary.columns == layer_.rotary_dim, "the backward pass takes one layer's rotary table");
  int depth = 0;
  for (int32_t position : positions) {
    require(position >= 0 && position <= depth, "the rows are not in depth-first order");
    require(position < rotary.rows, "a position lies outside the context");
    depth = position + 1;
    longest_ = std::max(longest_, depth);
  }
  cut_chunks();
}

void AttentionBackward::plan_mrope(Grid<int32_t> positions, const std::vector<int>& axes) {
  require(positions.rows == int64_t(positions_.size()), "each row needs its M-RoPE positions");
  row_angles_ = mrope_angles(rotary_, layer_.rotary_dim, positions, axes);
}

// Into chunks of about equal work, with a few tasks for each thread.
void AttentionBackward::cut_chunks() {
  constexpr int64_t kTasksPerThread = 4, kLeastRows = 32, kKeysPerRow = 64;  // a row's fixed cost
  const int rows = positions_.size();
  const int64_t count = std::min(ceil_div(rows, kLeastRows),
                                 ceil_div(kTasksPerThread * device_.threads(), layer_.kv_heads));
  int64_t total = 0, done = 0;
  for (int32_t position : positions_) total += position + kKeysPerRow;
  std::vector<int32_t> path;
  for (int row = 0; row < rows; ++row) {
    path.resize(positions_[row]);
    if (done * count >= total * int64_t(chunks_.size())) {
      chunks_.push_back({row, row, path, ancestor_count_});
      ancestor_count_ += path.size();
    }
    ++chunks_.back().end_row;
    path.push_back(row);
    done += positions_[row] + kKeysPerRow;
  }
}

void AttentionBackward::run(int window, Grid<float> qkv, Grid<float> dy, Grid<float> dqkv) {
  const int64_t rows = positions_.size(), kv_heads = layer_.kv_heads;
  require(window >= 0, "a window cannot be negative");
  require(qkv.has_shape(rows, layer_.qkv_features) && dqkv.has_shape(rows, qkv.columns) &&
              dy.has_shape(rows, layer_.heads * layer_.value_dim),
          "a buffer does not fit the planned rows");
  AttentionLayer layer = layer_;
  layer.window = window;
  if (!row_angles_.empty()) layer.row_angles = row_angles_.data();
  const KernelTable& kernels = device_.kernels();
  const int64_t head_floats = ancestor_count_ * kv_floats();
  const std::unique_ptr<float[]> of_ancestors(new float[kv_heads * head_floats]);
  device_.team().run(kernels.attention_backward_scratch_bytes(layer, longest_), [&](Team& team) {
    team.for_each_with_scratch(chunks_.size() * kv_heads, [&](int64_t index, char* scratch) {
      const Chunk& chunk = chunks_[index / kv_heads];
      const int head = index % kv_heads;
      float* share =
          of_ancestors.get() + head * head_floats + chunk.earlier_ancestors * kv_floats();
      kernels.attention_backward(
          layer,
          {qkv.data, dy.data, dqkv.data, share, positions_.data(), chunk.ancestors.data(),
           chunk.first_row, chunk.end_row, head, longest_},
          scratch);
    });
    team.for_each(kv_heads, [&](int64_t head) {
      add_to_ancestors(head, of_ancestors.get() + head * head_floats, dqkv);
    });
  });
}

void AttentionBackward::add_to_ancestors(int kv_head, const float* of_ancestors,
                                         Grid<float> dqkv) const {
  const int dim = layer_.head_dim;
  for (const Chunk& chunk : chunks_) {
    for (int32_t row : chunk.ancestors) {
      float* dkey = dqkv.row(row) + (layer_.heads + kv_head) * dim;
      for (int d = 0; d < dim; ++d) dkey[d] += of_ancestors[d];
      if (!layer_.latent) {
        float* dvalue = dkey + layer_.kv_heads * dim;
        for (int d = 0; d < dim; ++d) dvalue[d] += of_ancestors[dim + d];
      }
      of_ancestors += kv_floats();
    }
  }
}

}  // namespace rollout
