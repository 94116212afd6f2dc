// The plain structs that the gated delta rule's kernel takes. kernels/delta_rule.py defines it.
#pragma once

#include <cstdint>

namespace rollout {

constexpr int32_t kBegun = -1;  // in place of a source: the slot has begun its page already

// Offsets are in floats. A slot has a block for each layer and key head, which holds:
// - the convolution's inputs, as [conv_size - 1 + 16][channel], from before the page's start;
// - the page's keys, as [key_dim][16];
// - for each value head, the matrix at the page's start as [value_dim / 16][key_dim][16], the
//   page's deltas as [16][padded_value_dim], and its 16 decays.
struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, conv_size;
  int padded_value_dim;  // to a multiple of 16
  int channels;          // of one key head: its query, its key, and the values of its value heads
  int64_t keys_offset, heads_offset, head_floats, block_floats, slot_floats;
};

struct DeltaLayer {
  DeltaShape shape;
  float* blocks;      // the layer's, in the first slot
  const float* conv;  // [conv_size][every key head's channels], in the order of a row of qkvz
  const float* a_log;
  const float* dt_bias;
  const float* norm;
  float eps;
};

// One key head of consecutive tokens of one sequence. The arrays have all the rows of the step.
struct DeltaTask {
  const float* qkvz;
  const float* ba;
  float* y;
  const int32_t* positions;
  const int32_t* slots;
  int first_row, rows;
  int32_t source;  // as in StateMetadata
  int key_head;
};

}  // namespace rollout
