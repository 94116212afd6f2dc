// Chooses a row's experts and their weights, as rollout_engine/kernels/routing.py defines it.
#pragma once

#include <cstddef>
#include <optional>

#include "cpu/buffer.h"

namespace rollout {

struct SigmoidRouting {
  Span<float> bias;
  int groups, best_groups;
  float scale;
};

class Router {
 public:
  // A row takes `count` experts. Without `sigmoid`, their weights come from a softmax.
  Router(int experts, int count, bool normalise, std::optional<SigmoidRouting> sigmoid);

  size_t scratch_bytes() const;

  // Best first, and ties to the lowest. A NaN in any score makes every weight NaN, so that it
  // reaches the logits.
  void route(const float* scores, int32_t* chosen, float* weights, char* scratch) const;

 private:
  void route_by_softmax(const float* scores, int32_t* chosen, float* weights) const;
  void route_by_sigmoid(const float* scores, int32_t* chosen, float* weights, float* scratch) const;
  void keep_best_groups(float* biased, float* group_scores) const;

  int experts_, count_;
  bool normalise_;
  std::optional<SigmoidRouting> sigmoid_;
};

float sigmoid(float x);

}  // namespace rollout
