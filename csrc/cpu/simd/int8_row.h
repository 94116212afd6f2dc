// How a panel holds int8 weights, and how a tile multiplies them. In a step, each lane sums the
// products of four inputs. The sums are exact, so every instruction set gives the same integers.
//
// Each block of a panel starts with the scales of its two vectors of outputs. Tiles carry their
// integers in `Floats`, as bits.
#pragma once

#include "cpu/simd/int8.h"
#include "cpu/simd/tile.h"

namespace rollout {
namespace {

struct Int8Row : PlainRow<ElementType::kFloat32, 2> {
  static constexpr int kInputs = 4;
  static constexpr int kScaleBytes = 2 * sizeof(Floats);
  static constexpr int kBlockBytes = kScaleBytes + 2 * kLanes * kScaleBlock;
  // In a row of activations: a block's scale, and what the weights' offset adds to its sums.
  static constexpr int kScaleWords = 2;
#if defined(__aarch64__)
  static constexpr int kWeightOffset = 0;
#else
  static constexpr int kWeightOffset = 128;  // x86 takes one side of a product of bytes unsigned
#endif

  static ROLLOUT_INLINE void add_product(Floats& sum, Floats factors, Floats weights) {
    Floats result = sum;
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %1, %2, %0" : "+v"(result) : "v"(factors), "v"(weights));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %1, %2, %0" : "+x"(result) : "x"(factors), "x"(weights));
#elif defined(ROLLOUT_INTRINSIC)
    // The first instruction adds pairs in 16 bits. The quantiser sees to it that they fit.
    static constexpr Ints kOnes = Ints{} + 0x00010001;
    Floats products;
    asm("vpmaddubsw %2, %3, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(result), "=&v"(products)
        : "v"(factors), "v"(weights), "m"(kOnes));
#elif defined(__ARM_FEATURE_DOTPROD)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(result) : "w"(factors), "w"(weights));
#elif defined(__aarch64__)
    const int8x16_t a = int8x16_t(factors), b = int8x16_t(weights);
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b)), high = vmull_high_s8(a, b);
    result = Floats(vpadalq_s16(int32x4_t(result), vpaddq_s16(low, high)));
#else
    for (int shift = 0; shift < 32; shift += 8) {
      const Ints factor = Ints(Words(factors) << (24 - shift)) >> 24;
      result = Floats(Ints(result) + factor * Ints(Words(weights) >> shift & 0xff));
    }
#endif
    sum = result;
  }

  static ROLLOUT_INLINE Floats broadcast(const float* factors) {
    return Floats(Ints{} + load<int32_t>(factors));
  }

  static ROLLOUT_INLINE int scales_start(int inputs) { return inputs / kInputs; }

  static ROLLOUT_INLINE const char* codes_of(const char* panel, int64_t block) {
    return panel + block * kBlockBytes + kScaleBytes;
  }

  static ROLLOUT_INLINE void read_scales(const Panels& weights, int panel, int block, Floats* out) {
    read(codes_of(weights.data + panel * weights.panel_bytes, block) - kScaleBytes, out);
  }

  static ROLLOUT_INLINE Floats value_of(Floats sum, const float* scale) {
    const int32_t excess = kWeightOffset ? load<int32_t>(scale + 1) : 0;
    return __builtin_convertvector(Ints(sum) - excess, Floats);
  }
};

}  // namespace
}  // namespace rollout
