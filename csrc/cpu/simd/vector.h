// Vector primitives. The including file defines ROLLOUT_LANES; the compiler flags pick the rest.
//
// The build turns floating-point contraction off, so a product is fused only where the code says
// fma(). That keeps the rounding of a row the same in every instantiation of a tile.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "cpu/kernel_table.h"

#if ROLLOUT_LANES == 16 && defined(__AVX512F__)
#define ROLLOUT_INTRINSIC(name) _mm512_##name
#elif ROLLOUT_LANES == 8 && defined(__AVX2__)
#define ROLLOUT_INTRINSIC(name) _mm256_##name
#endif

#if defined(ROLLOUT_INTRINSIC)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own header
#endif
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ROLLOUT_INLINE inline __attribute__((always_inline))
// Accumulators stay in registers only if every loop over them is unrolled early.
#define ROLLOUT_UNROLL _Pragma("GCC unroll 16")

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed words are little-endian");

namespace rollout {
namespace {

constexpr int kLanes = ROLLOUT_LANES;
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif
constexpr int kAccumulators =
    kRegisters * 3 / 4;  // of a tile. The other registers hold its operands
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));

ROLLOUT_INLINE int min(int a, int b) { return a < b ? a : b; }
ROLLOUT_INLINE int max(int a, int b) { return a > b ? a : b; }
ROLLOUT_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

ROLLOUT_INLINE Floats splat(float x) { return x - Floats{}; }

template <class Vector = Floats>
ROLLOUT_INLINE Vector load(const void* source) {
  Vector v;
  memcpy(&v, source, sizeof v);
  return v;
}

ROLLOUT_INLINE void store(float* target, Floats v) { memcpy(target, &v, sizeof v); }

// Loads min(count, kLanes) floats; the other lanes hold `fill`.
ROLLOUT_INLINE Floats load_some(const float* source, int count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(source);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? source[i] : fill;
  return load(lanes);
}

ROLLOUT_INLINE void store_some(float* target, Floats v, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(target, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) target[i] = lanes[i];
}

template <class Vector>
ROLLOUT_INLINE void store_masked(uint8_t* target, Vector bits, Vector mask) {
  const Vector merged = (load<Vector>(target) & ~mask) | (bits & mask);
  memcpy(target, &merged, sizeof merged);
}

ROLLOUT_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(ROLLOUT_INTRINSIC)
  return ROLLOUT_INTRINSIC(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum = fma(a, b, sum), in the register that holds `sum`. Left to choose among the forms of the
// instruction, GCC moves accumulators around and spills from a tile that needs every register.
ROLLOUT_INLINE void fma_into(Floats& sum, Floats a, Floats b) {
#if defined(ROLLOUT_INTRINSIC)
  Floats result = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#elif defined(__aarch64__)
  Floats result = sum;
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(result) : "w"(a), "w"(b));
  sum = result;
#else
  sum = fma(a, b, sum);
#endif
}

// The 64-bit products of the low halves.
ROLLOUT_INLINE Longs multiply_low(Longs words, uint64_t factor) {
#if defined(ROLLOUT_INTRINSIC)
  using Native = long long __attribute__((vector_size(4 * kLanes)));
  return Longs(ROLLOUT_INTRINSIC(mul_epu32)(Native(words), Native(Longs{} + factor)));
#else
  return (words & 0xffffffff) * factor;
#endif
}

ROLLOUT_INLINE Ints lane_indices() {
  static constexpr int32_t kIndices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices);
}

ROLLOUT_INLINE float sum_lanes(Floats v) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

ROLLOUT_INLINE float max_lanes(Floats v) {
  float best = v[0];
  for (int i = 1; i < kLanes; ++i) best = v[i] > best ? v[i] : best;
  return best;
}

// exp(x) for x <= 0, to about 2 ulp. Exactly 1 at 0 and exactly 0 below -87; NaN stays NaN.
ROLLOUT_INLINE Floats exp_nonpositive(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent bias, in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = float(M_LN2 - kLn2High);
  const Floats biased = fma(x, splat(float(M_LOG2E)), splat(kRound));
  const Floats n = biased - kRound;
  const Floats r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Floats series = fma(splat(1.f / 720), r, splat(1.f / 120));
  series = fma(series, r, splat(1.f / 24));
  series = fma(series, r, splat(1.f / 6));
  series = fma(series, r, splat(1.f / 2));
  series = fma(series, r, splat(1.f));
  series = fma(series, r, splat(1.f));
  return x < -87.f ? Floats{} : series * Floats(Words(biased) << 23);
}

}  // namespace
}  // namespace rollout
