// The backward pass of attention over trees of tokens, planned once for all layers.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/device.h"
#include "cpu/head_shape.h"

namespace rollout {

class AttentionBackward {
 public:
  // The rows are in depth-first order, so their `positions` are all that describes the trees.
  // Keys and values are rounded to `type`.
  AttentionBackward(Device& device, ElementType type, const HeadShape& shape, Grid<float> rotary,
                    Span<int32_t> positions);

  // Rotates the rows to these positions instead (see mrope_angles).
  void plan_mrope(Grid<int32_t> positions, const std::vector<int>& axes);

  void run(int window, Grid<float> qkv, Grid<float> dy, Grid<float> dqkv);

 private:
  // Consecutive rows, which one task takes for one KV head. Of the earlier rows, they see only the
  // first one's ancestors. So no two tasks write to the same place, and no sum depends on timing.
  struct Chunk {
    int first_row, end_row;
    std::vector<int32_t> ancestors;
    int64_t earlier_ancestors;  // how many all earlier chunks have
  };

  // Of the gradients of one key and its value.
  int64_t kv_floats() const { return (layer_.latent ? 1 : 2) * layer_.head_dim; }
  void cut_chunks();
  void add_to_ancestors(int kv_head, const float* of_ancestors, Grid<float> dqkv) const;

  Device& device_;
  Grid<float> rotary_;
  AttentionLayer layer_{};
  std::vector<int32_t> positions_;
  std::vector<float> row_angles_;  // empty unless M-RoPE has been planned
  std::vector<Chunk> chunks_;
  int64_t ancestor_count_ = 0;
  int longest_ = 0;
};

}  // namespace rollout
