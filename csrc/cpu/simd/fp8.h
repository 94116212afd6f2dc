// The quantiser that rollout_engine/kernels/fp8.py defines, bit for bit.
#pragma once

#include "cpu/simd/peaks.h"

namespace rollout {
namespace {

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
  const Floats scale = scales_of(Ints(splat(highest_peak(peaks))));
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
  Ints peaks[kScaleBlock / kLanes];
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
  for (int first = 0; first < band.columns; first += kScaleBlock) {
    const int width = min(kScaleBlock, band.columns - first);
    const float* x = band.values + first;
    if (band.by_column) {
      quantise_columns(x, band.rows, width, band.columns, band.codes + first, band.scales + first);
    } else {
      band.scales[first / kScaleBlock] =
          quantise_block(x, band.rows, width, band.columns, band.codes + first);
    }
  }
}

void dequantise(const Band& band) {
  for (int64_t row = 0; row < int64_t(band.rows) * band.columns; row += band.columns) {
    for (int i = 0; i < band.columns; i += kLanes) {
      const int count = band.columns - i;
      const Floats scale =
          band.by_column ? load_some(band.scales + i, count) : splat(band.scales[i / kScaleBlock]);
      store_some(band.values + row + i, load_codes(band.codes + row + i, count) * scale, count);
    }
  }
}

}  // namespace
}  // namespace rollout
