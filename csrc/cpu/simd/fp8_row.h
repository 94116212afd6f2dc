// How a panel holds FP8 weights, and how a tile multiplies them. A step takes kInputs inputs.
#pragma once

#include "cpu/simd/bfloat16_row.h"
#include "cpu/simd/fp8.h"

namespace rollout {
namespace {

#if !defined(ROLLOUT_BFLOAT16_PRODUCTS)

// Two vectors of outputs, interleaved, so that shifts and masks separate them.
template <>
struct PanelRow<ElementType::kFp8> : Fused {
  static constexpr int kVectors = 2, kBytes = 2 * kLanes;
  static constexpr float kUnit = kFp8Unit;

  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    const Shorts pairs = load<Shorts>(row);
    out[0] = widen_shifted_fp8(SignedShorts(pairs << 8) >> 1);
    out[1] = widen_shifted_fp8(SignedShorts(pairs) >> 1);
  }

  static ROLLOUT_INLINE void write(uint8_t* panel, int64_t input, int half, Words codes,
                                   Words mask) {
    store_masked(panel + input * kBytes, __builtin_convertvector(codes << 8 * half, Shorts),
                 __builtin_convertvector((mask & 0xff) << 8 * half, Shorts));
  }

  // Lays a group's activations out as `broadcast` takes them.
  static ROLLOUT_INLINE void write_factors(const uint8_t* codes, int count, float* factors) {
    for (int i = 0; i < count; i += kLanes) {
      store_some(factors + i, load_codes(codes + i, count - i), count - i);
    }
  }
};

#else

// Every code is a bfloat16, and so are the activations. Their products are exact in fp32, and one
// instruction makes two for each lane. Tables widen the codes, subnormals included.
template <>
struct PanelRow<ElementType::kFp8> : Bfloat16Row {
  static constexpr int kBytes = 4 * kLanes;
  static constexpr float kUnit = 1;

  struct Tables {
    alignas(kCacheLine) uint8_t bytes[2][128] = {};  // the low and the high byte of each magnitude
    constexpr Tables() {
      for (int code = 1; code < 128; ++code) {
        int exponent = code >> 3, mantissa = code & 7;
        if (exponent == 0) {
          for (exponent = 1; mantissa < 8; mantissa <<= 1) --exponent;
        }
        const int bits = (exponent + 127 - 7) << 7 | (mantissa & 7) << 4;
        bytes[0][code] = bits & 0xff, bytes[1][code] = bits >> 8;
      }
    }
  };

  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    static constexpr Tables kTables;
    const __m512i codes = load<__m512i>(row);
    const auto look_up = [&](const uint8_t* table) __attribute__((always_inline)) {
      return _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
    };
    const __m512i low = look_up(kTables.bytes[0]);
    const __m512i high = look_up(kTables.bytes[1]) | (codes & _mm512_set1_epi8(-128));
    out[0] = Floats(_mm512_unpacklo_epi8(low, high));
    out[1] = Floats(_mm512_unpackhi_epi8(low, high));
  }

  // In the order that `read` unpacks: the two vectors take turns, eight bytes at a time.
  static ROLLOUT_INLINE void write(uint8_t* panel, int64_t input, int half, Words codes,
                                   Words mask) {
    const auto placed = [&](Words bytes) __attribute__((always_inline)) {
      const __m256i pairs = _mm512_cvtepi32_epi16(__m512i(bytes << 8 * (input % 2)));
      return _mm512_maskz_expand_epi64(0x55 << half, _mm512_castsi256_si512(pairs));
    };
    store_masked(panel + input / 2 * kBytes, placed(codes), placed(mask & 0xff));
  }

  static ROLLOUT_INLINE void write_factors(const uint8_t* codes, int count, float* factors) {
    uint16_t halves[kScaleBlock];
    for (int i = 0; i < count; i += kLanes) {
      const Words bits = Words(load_codes(codes + i, count - i)) >> 16;
      const Shorts narrowed = __builtin_convertvector(bits, Shorts);
      memcpy(halves + i, &narrowed, sizeof narrowed);
    }
    memcpy(factors, halves, ceil_div(count, 2) * sizeof(float));
  }
};

#endif

// A row of activations has a float's room for each input, and then the scales of its blocks.
struct Fp8Row : PanelRow<ElementType::kFp8> {
  static constexpr int kScaleWords = 1;

  static ROLLOUT_INLINE int scales_start(int inputs) { return inputs; }

  static ROLLOUT_INLINE const char* codes_of(const char* panel, int64_t block) {
    return panel + block * 2 * kLanes * kScaleBlock;
  }

  static ROLLOUT_INLINE void read_scales(const Panels& weights, int panel, int block, Floats* out) {
    const float* table = weights.scales + block;
    for (int v = 0; v < 2; ++v) {
      const int32_t* first = weights.first_scales + (2 * panel + v) * kLanes;
      Floats scale = splat(table[first[0]]);
      // They never fall, so equal ends mean that no block of rows ends inside the vector.
      if (__builtin_expect(first[0] != first[kLanes - 1], 0)) {
        float lanes[kLanes];
        for (int i = 0; i < kLanes; ++i) lanes[i] = table[first[i]];
        scale = load(lanes);
      }
      out[v] = scale * kUnit;
    }
  }

  static ROLLOUT_INLINE Floats value_of(Floats sum, const float*) { return sum; }
};

int64_t fp8_operand_size(int inputs) { return inputs + ceil_div(inputs, kScaleBlock); }

void quantise_fp8_operand(const Panels& weights, const float* x, float* y) {
  const int size = weights.inputs;
  for (int first = 0; first < size; first += kScaleBlock) {
    const int width = min(kScaleBlock, size - first);
    uint8_t codes[kScaleBlock];
    y[size + first / kScaleBlock] = quantise_block(x + first, 1, width, width, codes);
    Fp8Row::write_factors(codes, width, y + first / Fp8Row::kInputs);
  }
}

}  // namespace
}  // namespace rollout
