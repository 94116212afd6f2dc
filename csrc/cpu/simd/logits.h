// The sampler's passes over a whole row of logits. Throughout, z = (logit - peak) * scale.
#pragma once

#include "cpu/noise.h"
#include "cpu/simd/vector.h"

namespace rollout {
namespace {

constexpr int kLogitBlock = 128;

float peak(const float* logits, int size) {
  Floats best = splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) {
    best = max(best, load_some(logits + i, size - i, -kInfinity));
  }
  return max_lanes(best);
}

// Sums blocks in floats and the blocks in doubles: a long float sum would drop the small terms.
template <class Term>
ROLLOUT_INLINE double sum_over_z(const float* logits, int size, float peak, float scale,
                                 Term term) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  Doubles totals{};
  for (int first = 0; first < size; first += kLogitBlock) {
    Floats block{};
    for (int i = first; i < min(size, first + kLogitBlock); i += kLanes) {
      block += term((load_some(logits + i, size - i, -kInfinity) - peak) * scale);
    }
    totals += __builtin_convertvector(block, Doubles);
  }
  double total = 0;
  for (int i = 0; i < kLanes; ++i) total += totals[i];
  return total;
}

double sum_exp(const float* logits, int size, float peak, float scale) {
  return sum_over_z(logits, size, peak, scale, [](Floats z) { return exp_nonpositive(z); });
}

// The sum of z * exp(z). The bound keeps an infinite z from turning its exp of 0 into NaN.
double sum_z_exp(const float* logits, int size, float peak, float scale) {
  return sum_over_z(logits, size, peak, scale,
                    [](Floats z) { return max(z, splat(-128.f)) * exp_nonpositive(z); });
}

// The random words of a block of tokens.
ROLLOUT_INLINE void fill_words(uint64_t key, uint64_t position, int first, uint32_t* words) {
  constexpr int kCounters = kLogitBlock / 4, kWidth = kLanes / 2;
  static constexpr uint64_t kSteps[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  uint64_t pairs[2][kCounters];  // words 0 and 1 of each counter, and words 2 and 3
  for (int i = 0; i < kCounters; i += kWidth) {
    const Longs blocks = load<Longs>(kSteps) + uint64_t(first / 4 + i);
    Longs c[4] = {Longs{} + kTokenStream, Longs{} + position, blocks, Longs{}};
    philox(key, c, multiply_low);
    for (int half = 0; half < 2; ++half) {
      const Longs pair = (c[2 * half] & 0xffffffff) | c[2 * half + 1] << 32;
      memcpy(&pairs[half][i], &pair, sizeof pair);
    }
  }
  for (int i = 0; i < kCounters; ++i) {
    memcpy(words + 4 * i, &pairs[0][i], 8);
    memcpy(words + 4 * i + 2, &pairs[1][i], 8);
  }
}

// An upper bound of gumbel(word) without a logarithm. The noise is at most -log(v), and a float's
// bits, read as an integer, lie on a chord under its log2. The last term covers rounding.
ROLLOUT_INLINE Floats noise_bound(Words words) {
  const Floats halved = __builtin_convertvector(Ints(words >> 1), Floats);
  const Floats bits = __builtin_convertvector(Ints(halved), Floats);
  return fma(bits, splat(float(-M_LN2 * 0x1p-23)), splat(float((127 + 31) * M_LN2 + 1e-3)));
}

// The lowest token with the largest z + noise. The exact noise is computed only for the few tokens
// whose bound beats the best so far.
int noisy_argmax(const float* logits, int size, float peak, float scale, uint64_t key,
                 uint32_t position) {
  double best = kLowestNoise;  // the peak, where z is 0, scores more
  int winner = 0;
  for (int first = 0; first < size; first += kLogitBlock) {
    const int count = min(kLogitBlock, size - first);
    uint32_t words[kLogitBlock];
    fill_words(key, position, first, words);
    float bounds[kLogitBlock];
    Floats highest = splat(-kInfinity);
    for (int i = 0; i < count; i += kLanes) {
      const Floats z = (load_some(logits + first + i, count - i, -kInfinity) - peak) * scale;
      const Floats bound = z + noise_bound(load<Words>(words + i));
      store(bounds + i, bound);
      highest = max(highest, bound);
    }
    if (max_lanes(highest) <= best) continue;
    for (int i = 0; i < count; ++i) {
      if (bounds[i] <= best) continue;
      const double score = (logits[first + i] - peak) * scale + gumbel(words[i]);
      if (score > best) best = score, winner = first + i;
    }
  }
  return winner;
}

}  // namespace
}  // namespace rollout
