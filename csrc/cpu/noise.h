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

// Philox4x32-10 (Salmon et al., 2011) at the counter (stream, position, block, 0).
static inline void philox(uint64_t key, uint32_t stream, uint32_t position, uint32_t block,
                          uint32_t* words) {
  uint32_t c0 = stream, c1 = position, c2 = block, c3 = 0;
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const uint64_t p0 = uint64_t(0xD2511F53u) * c0, p1 = uint64_t(0xCD9E8D57u) * c2;
    c0 = uint32_t(p1 >> 32) ^ c1 ^ k0;
    c1 = uint32_t(p1);
    c2 = uint32_t(p0 >> 32) ^ c3 ^ k1;
    c3 = uint32_t(p0);
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  words[0] = c0, words[1] = c1, words[2] = c2, words[3] = c3;
}

// Small words give large noise: floats are dense near 0, so the tail that lets rare tokens win
// keeps all 32 bits. v is exact in a double and strictly inside (0, 1).
static inline double gumbel(uint32_t word) {
  const double v = (word + 0.5) * 0x1p-32;
  return -log(-log1p(-v));
}

static inline double token_noise(uint64_t key, uint32_t position, int token) {
  uint32_t words[4];
  philox(key, kTokenStream, position, token / 4, words);
  return gumbel(words[token % 4]);
}

}  // namespace rollout
