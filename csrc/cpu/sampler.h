// From logits to a token and its log-probabilities. docs/sampling.md has the definitions.
#pragma once

#include "cpu/buffer.h"
#include "cpu/device.h"

namespace rollout {

// Mirrors DRAW in rollout_engine/kernels/sampling.py, which documents the fields.
struct Draw {
  uint64_t key;
  double top_p, min_p;
  float inverse_temperature, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, top_logprobs, position, prompt_length, history_row, first_banned, banned_count;
  int32_t offered, offered_token;
  float bar;
};

struct SampleBatch {
  Grid<float> logits;
  Span<Draw> draws;
  Grid<int32_t> history;
  Span<int32_t> banned;
  Span<int32_t> always_banned;

  Span<int32_t> tokens;  // -1 where the logits hold NaN or infinity
  Grid<float> logprobs;  // [row][sampled, raw, tempered]
  Grid<int32_t> top_tokens;
  Grid<float> top_logprobs;
};

void sample(Device& device, const SampleBatch& batch);

}  // namespace rollout
