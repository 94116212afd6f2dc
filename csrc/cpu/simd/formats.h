// Between fp32 and the narrow types. All round to nearest, ties to even, as torch does.
#pragma once

#include "cpu/simd/vector.h"

namespace rollout {
namespace {

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using SignedShorts = int16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
using PackedShorts = long long __attribute__((vector_size(2 * kLanes)));  // as intrinsics want them

constexpr int32_t kMagnitudeBits = 0x7fffffff, kInfinityBits = 0x7f800000;

template <ElementType Type>
struct TypeConstant {
  static constexpr ElementType value = Type;
};

template <class Function>
ROLLOUT_INLINE void with_type(ElementType type, Function function) {
  switch (type) {
    case ElementType::kFloat32:
      return function(TypeConstant<ElementType::kFloat32>{});
    case ElementType::kBFloat16:
      return function(TypeConstant<ElementType::kBFloat16>{});
    case ElementType::kFloat16:
      return function(TypeConstant<ElementType::kFloat16>{});
    case ElementType::kFp8:
      return function(TypeConstant<ElementType::kFp8>{});
    case ElementType::kInt8:  // only matrices have it, and they take other kernels
      return;
  }
}

ROLLOUT_INLINE Floats widen_bfloat16(Shorts bits) {
#if defined(ROLLOUT_INTRINSIC)
  return Floats(Words(ROLLOUT_INTRINSIC(cvtepu16_epi32)(PackedShorts(bits))) << 16);
#else
  return Floats(__builtin_convertvector(bits, Words) << 16);
#endif
}

ROLLOUT_INLINE Floats widen_float16(Shorts bits) {
#if defined(ROLLOUT_INTRINSIC)
  return ROLLOUT_INTRINSIC(cvtph_ps)(PackedShorts(bits));
#elif defined(__aarch64__)
  return vcvt_f32_f16(float16x4_t(bits));
#else
  const Words half = __builtin_convertvector(bits, Words);
  const Words magnitude = half & 0x7fff;
  const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Words normal = (magnitude << 13) + ((127 - 15) << 23);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Floats((magnitude < 0x7c00 ? finite : normal | kInfinityBits) | (half >> 15 << 31));
#endif
}

// An FP8 code in the right bits of a float16 is that number over 256, subnormals included. Users
// fold the factor into the scale. The scale also carries NaN, whose code reads as a number here.
constexpr float kFp8Unit = 256;

// Takes signed codes that were shifted left by 7.
ROLLOUT_INLINE Floats widen_shifted_fp8(SignedShorts shifted) {
  return widen_float16(Shorts(shifted) & 0xbf80);
}

ROLLOUT_INLINE Floats load_fp8(const void* source) {
#if defined(ROLLOUT_INTRINSIC) && ROLLOUT_LANES == 16
  const auto codes = SignedShorts(_mm256_cvtepi8_epi16(load<__m128i>(source)));
#elif defined(ROLLOUT_INTRINSIC)
  const auto codes = SignedShorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(source))));
#else
  const auto codes = __builtin_convertvector(load<SignedBytes>(source), SignedShorts);
#endif
  return widen_shifted_fp8(SignedShorts(Shorts(codes) << 7));
}

ROLLOUT_INLINE Ints is_nan(Floats x) { return Ints(Words(x) & kMagnitudeBits) > kInfinityBits; }

template <int Dropped>
ROLLOUT_INLINE Words round_off(Words bits) {
  return (bits + ((1 << (Dropped - 1)) - 1) + (bits >> Dropped & 1)) >> Dropped;
}

// The bits of x in a type with fewer exponents. Magnitudes past the code `Top` become that code.
template <int ExponentBits, int MantissaBits, int Top>
ROLLOUT_INLINE Words to_small_float(Floats x) {
  constexpr int kBias = (1 << (ExponentBits - 1)) - 1, kSign = ExponentBits + MantissaBits;
  constexpr float kLeastNormal = 1.f / (1 << (kBias - 1));
  const Words magnitude = Words(x) & kMagnitudeBits;
  const Words normal = round_off<23 - MantissaBits>(magnitude) - ((127 - kBias) << MantissaBits);
  // Floats of this size are spaced as the subnormals are, so adding one rounds.
  const Floats anchor = splat(kLeastNormal * (1 << (23 - MantissaBits)));
  const Words subnormal = Words(Floats(magnitude) + anchor) - Words(anchor);
  const Ints code = Ints(Floats(magnitude) < kLeastNormal ? subnormal : normal);
  const Ints number = code < Top ? code : Top;
  return Words(is_nan(x) ? (1 << kSign) - 1 : number) | Words(x) >> 31 << kSign;
}

ROLLOUT_INLINE Words to_bfloat16(Floats x) { return is_nan(x) ? 0x7fc0 : round_off<16>(Words(x)); }
ROLLOUT_INLINE Words to_float16(Floats x) { return to_small_float<5, 10, 0x7c00>(x); }  // infinity
ROLLOUT_INLINE Words to_fp8(Floats x) { return to_small_float<4, 3, 0x7e>(x); }         // 448

}  // namespace
}  // namespace rollout
