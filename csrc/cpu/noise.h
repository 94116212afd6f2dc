// Addressed noise: a pure function of (key, stream, position, token). See docs/sampling.md.
//
// Everything is static because this header is compiled once per instruction set.
#pragma once

#include <math.h>

#include <cstdint>

namespace rollout {

constexpr uint32_t kTokenStream = 0;

// Below gumbel() of every word.
constexpr float kLowestNoise = -3.14f;

// Philox4x32-10 (Salmon et al., 2011), in place. A Word is 64 bits wide, or a vector of such, and
// only its low half counts; multiply(word, factor) is the full product of that half.
template <class Word, class Multiply>
static inline __attribute__((always_inline)) void philox(uint64_t key, Word (&c)[4],
                                                         Multiply multiply) {
  uint64_t k0 = key, k1 = key >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const Word p0 = multiply(c[0], 0xD2511F53u), p1 = multiply(c[2], 0xCD9E8D57u);
    c[0] = (p1 >> 32) ^ (c[1] ^ k0);
    c[1] = p1;
    c[2] = (p0 >> 32) ^ (c[3] ^ k1);
    c[3] = p0;
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
}

// Small words give large noise: floats are dense near 0, so the tail that lets rare tokens win
// keeps all 32 bits. v is exact in a double and strictly inside (0, 1).
static inline double gumbel(uint32_t word) {
  const double v = (word + 0.5) * 0x1p-32;
  return -log(-log1p(-v));
}

static inline double token_noise(uint64_t key, uint32_t position, int token) {
  uint64_t words[4] = {kTokenStream, position, uint64_t(token / 4), 0};
  philox(key, words, [](uint32_t word, uint64_t factor) { return word * factor; });
  return gumbel(uint32_t(words[token % 4]));
}

}  // namespace rollout
