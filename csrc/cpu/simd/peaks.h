// The largest magnitude in a block, from which both quantisers take its scale.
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

ROLLOUT_INLINE float highest_peak(Ints peaks) {
  int32_t peak = 0;
  for (int i = 0; i < kLanes; ++i) peak = max(peak, peaks[i]);
  return load<float>(&peak);
}

}  // namespace
}  // namespace rollout
