#include "cpu/router.h"

#include <algorithm>
#include <cmath>

#include "cpu/check.h"

namespace rollout {
namespace {

constexpr float kSumEps = 1e-20f;

void choose_best(const float* scores, int size, int count, int32_t* chosen) {
  for (int index = 0; index < size; ++index) {
    int place = std::min(index, count);
    for (; place > 0 && scores[index] > scores[chosen[place - 1]]; --place) {
      if (place < count) chosen[place] = chosen[place - 1];
    }
    if (place < count) chosen[place] = index;
  }
}

}  // namespace

float sigmoid(float x) { return 1 / (1 + expf(-x)); }

Router::Router(int experts, int count, bool normalise, std::optional<SigmoidRouting> sigmoid)
    : experts_(experts), count_(count), normalise_(normalise), sigmoid_(sigmoid) {
  require(count >= 1 && count <= experts, "there are too few experts");
  if (!sigmoid) return;
  const int groups = sigmoid->groups, best = sigmoid->best_groups;
  require(sigmoid->bias.size == experts, "each expert needs one bias");
  require(best >= 1 && best <= groups, "best_groups must be from 1 to the number of groups");
  require(best == groups || (experts % groups == 0 && experts / groups >= 2),
          "the experts must form equal groups of two or more");
}

size_t Router::scratch_bytes() const {
  return sigmoid_ ? (experts_ + sigmoid_->groups) * sizeof(float) : 0;
}

void Router::route(const float* scores, int32_t* chosen, float* weights, char* scratch) const {
  if (!sigmoid_) return route_by_softmax(scores, chosen, weights);
  route_by_sigmoid(scores, chosen, weights, reinterpret_cast<float*>(scratch));
}

void Router::route_by_softmax(const float* scores, int32_t* chosen, float* weights) const {
  choose_best(scores, experts_, count_, chosen);
  const float peak = scores[chosen[0]];
  float all = 0, best = 0;
  for (int expert = 0; expert < experts_; ++expert) all += expf(scores[expert] - peak);
  for (int i = 0; i < count_; ++i) best += weights[i] = expf(scores[chosen[i]] - peak);
  const float total = normalise_ && !std::isnan(all) ? best : all;
  for (int i = 0; i < count_; ++i) weights[i] /= total;
}

void Router::route_by_sigmoid(const float* scores, int32_t* chosen, float* weights,
                              float* scratch) const {
  float* const biased = scratch;
  bool has_nan = false;
  for (int expert = 0; expert < experts_; ++expert) {
    biased[expert] = sigmoid(scores[expert]) + sigmoid_->bias[expert];
    has_nan |= std::isnan(biased[expert]);
  }
  if (sigmoid_->best_groups < sigmoid_->groups) keep_best_groups(biased, biased + experts_);
  choose_best(biased, experts_, count_, chosen);
  float sum = 0;
  for (int i = 0; i < count_; ++i) sum += weights[i] = sigmoid(scores[chosen[i]]);
  const float total = has_nan ? NAN : normalise_ ? sum + kSumEps : 1;
  for (int i = 0; i < count_; ++i) weights[i] = weights[i] / total * sigmoid_->scale;
}

// Gives the experts of the other groups a score of -inf.
void Router::keep_best_groups(float* biased, float* group_scores) const {
  const int groups = sigmoid_->groups, size = experts_ / groups;
  for (int group = 0; group < groups; ++group) {
    const float* const own = biased + group * size;
    int32_t best[2];
    choose_best(own, size, 2, best);
    group_scores[group] = own[best[0]] + own[best[1]];
  }
  for (int group = 0; group < groups; ++group) {
    const float score = group_scores[group];
    int ahead = 0;
    for (int other = 0; other < groups; ++other) {
      ahead += other < group ? group_scores[other] >= score : group_scores[other] > score;
    }
    if (ahead >= sigmoid_->best_groups) std::fill_n(biased + group * size, size, -INFINITY);
  }
}

}  // namespace rollout
