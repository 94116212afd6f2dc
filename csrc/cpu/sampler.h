// From logits to a token and its log-probabilities. docs/sampling.md has the definitions.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/device.h"

namespace rollout {

// Mirrors DRAW in rollout_engine/sampling/metadata.py, which documents the fields.
struct Draw {
  uint64_t key;
  double top_p, min_p;
  float inverse_temperature, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, top_logprobs, position, prompt_length, seen_row, bitmask, bias;
  int32_t try_reuse, reuse_token;
  float accept_threshold;
  int32_t sampling_mask, entropy, counted, distinct;
};

// Mirrors SeenTokens in rollout_engine/sampling/metadata.py.
struct SeenTokens {
  int32_t counted = 0;
  Span<int32_t> tokens, counts, rest;
};

// Mirrors LogitBias in rollout_engine/sampling/metadata.py.
struct LogitBias {
  Span<int32_t> tokens;
  Span<float> values;
};

struct SampleBatch {
  Grid<float> logits;
  Span<Draw> draws;
  const std::vector<SeenTokens>& seen_tokens;  // one for each draw, if any is penalised
  Grid<uint32_t> bitmasks;
  const std::vector<LogitBias>& biases;
  Span<int32_t> always_banned;

  Span<int32_t> tokens;  // -1 where the logits hold NaN or infinity
  Grid<float> logprobs;  // [row][sampled, raw, tempered]
  Grid<int32_t> top_tokens;
  Grid<float> top_logprobs;
  Grid<uint32_t> mask_bits;  // zeros that gain a bit for each kept token; no rows if no draw asks
  Span<float> entropies;     // empty if no draw asks
};

void sample(Device& device, const SampleBatch& batch);

}  // namespace rollout
