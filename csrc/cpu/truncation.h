// top-k, top-p and min-p without sorting the vocabulary.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/buffer.h"

namespace rollout {

struct Candidate {
  float logit;
  int32_t token;
  double mass;
};

// Larger logits first, and the lower token among equals, as greedy decoding has it.
constexpr auto ranks_before = [](const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
};

// The `count` best tokens above `floor`, in no order. `room` holds as many as there are logits.
inline Span<Candidate> select_best(Span<const float> logits, int64_t count, float floor,
                                   Candidate* room) {
  int64_t size = 0;
  const auto shrink = [&] {
    std::nth_element(room, room + count - 1, room + size, ranks_before);
    size = count;
    floor = room[count - 1].logit;
  };
  for (int32_t token = 0; token < logits.size; ++token) {
    if (logits[token] <= floor) continue;
    room[size++] = {logits[token], token, 0};
    if (size == 2 * count + 32) shrink();
  }
  if (size > count) shrink();
  return {room, size};
}

// The fewest best candidates whose mass reaches `target`, found by halving.
inline Span<Candidate> select_nucleus(Span<Candidate> candidates, double target) {
  Candidate *begin = candidates.begin(), *end = candidates.end();
  while (end - begin > 1) {
    Candidate* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, ranks_before);
    double mass = 0;
    for (const Candidate* c = begin; c < middle; ++c) mass += c->mass;
    if (mass >= target) {
      end = middle;
    } else {
      target -= mass;
      begin = middle;
    }
  }
  return {candidates.data, end - candidates.data};
}

}  // namespace rollout
