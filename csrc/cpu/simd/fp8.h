// The quantiser that rollout_engine/kernels/fp8.py defines, bit for bit.
#pragma once

#include "cpu/simd/formats.h"

namespace rollout {
namespace {

// Magnitudes are compared as integers, where NaN is the largest and so reaches the scale.
ROLLOUT_INLINE Ints higher_peak(Ints peak, Floats x) {
  const Ints magnitude = Ints(Words(x) & kMagnitudeBits);
  return magnitude > peak ? magnitude : peak;
}

ROLLOUT_INLINE Ints least_peak() { return Ints(splat(0x1p-100f)); }

ROLLOUT_INLINE Floats scales_of(Ints peaks) {
  const Floats scales = Floats(peaks) * (1.f / 448);
  return scales + (scales - scales);  // turns infinity into NaN
}

ROLLOUT_INLINE void store_codes(uint8_t* target, Floats x, int count) {
  const Bytes codes = __builtin_convertvector(to_fp8(x), Bytes);
  if (__builtin_expect(count >= kLanes, 1)) return void(memcpy(target, &codes, kLanes));
  memcpy(target, &codes, count);
}

ROLLOUT_INLINE Floats load_codes(const uint8_t* source, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return load_fp8(source) * kFp8Unit;
  uint8_t codes[kLanes] = {};
  memcpy(codes, source, count);
  return load_fp8(codes) * kFp8Unit;
}

// A block of values that share the scale that it returns.
float quantise_block(const float* x, int rows, int columns, int64_t stride, uint8_t* codes) {
  Ints peaks = least_peak();
  for (int64_t row = 0; row < rows * stride; row += stride) {
    for (int i = 0; i < columns; i += kLanes) {
      peaks = higher_peak(peaks, load_some(x + row + i, columns - i));
    }
  }
  int32_t peak = 0;
  for (int i = 0; i < kLanes; ++i) peak = max(peak, peaks[i]);
  const Floats scale = scales_of(Ints{} + peak);
  for (int64_t row = 0; row < rows * stride; row += stride) {
    for (int i = 0; i < columns; i += kLanes) {
      store_codes(codes + row + i, load_some(x + row + i, columns - i) / scale, columns - i);
    }
  }
  return scale[0];
}

// A block in which each column has its own scale.
void quantise_columns(const float* x, int rows, int columns, int64_t stride, uint8_t* codes,
                      float* scales) {
  Ints peaks[kFp8Block / kLanes];
  for (Ints& peak : peaks) peak = least_peak();
  for (int64_t row = 0; row < rows * stride; row += stride) {
    for (int i = 0; i < columns; i += kLanes) {
      peaks[i / kLanes] = higher_peak(peaks[i / kLanes], load_some(x + row + i, columns - i));
    }
  }
  for (int i = 0; i < columns; i += kLanes) {
    store_some(scales + i, scales_of(peaks[i / kLanes]), columns - i);
  }
  for (int64_t row = 0; row < rows * stride; row += stride) {
    for (int i = 0; i < columns; i += kLanes) {
      const Floats scaled = load_some(x + row + i, columns - i) / scales_of(peaks[i / kLanes]);
      store_codes(codes + row + i, scaled, columns - i);
    }
  }
}

void quantise(const Band& band) {
  for (int first = 0; first < band.columns; first += kFp8Block) {
    const int width = min(kFp8Block, band.columns - first);
    const float* x = band.values + first;
    if (band.by_column) {
      quantise_columns(x, band.rows, width, band.columns, band.codes + first, band.scales + first);
    } else {
      band.scales[first / kFp8Block] =
          quantise_block(x, band.rows, width, band.columns, band.codes + first);
    }
  }
}

void dequantise(const Band& band) {
  for (int64_t row = 0; row < int64_t(band.rows) * band.columns; row += band.columns) {
    for (int i = 0; i < band.columns; i += kLanes) {
      const int count = band.columns - i;
      const Floats scale =
          band.by_column ? load_some(band.scales + i, count) : splat(band.scales[i / kFp8Block]);
      store_some(band.values + row + i, load_codes(band.codes + row + i, count) * scale, count);
    }
  }
}

}  // namespace
}  // namespace rollout
