// The quantiser that rollout_engine/kernels/int8.py defines, bit for bit.
#pragma once

#include "cpu/simd/peaks.h"
#include "cpu/simd/transpose.h"

namespace rollout {
namespace {

constexpr int kRunVectors = kRotatedRun / kLanes;

template <int Distance, int... Lane>
ROLLOUT_INLINE Floats partners(Floats x, std::integer_sequence<int, Lane...>) {
  return Floats{x[Lane ^ Distance]...};
}

// The Hadamard transform, from the stage whose pairs lie `Distance` apart.
template <int Distance = 1>
ROLLOUT_INLINE void rotate_run(Floats* run) {
  ROLLOUT_UNROLL
  for (int v = 0; v < kRunVectors; ++v) {
    if constexpr (Distance < kLanes) {
      const Floats signs = lane_indices() & Distance ? splat(-1) : splat(1);
      run[v] = fma(run[v], signs, partners<Distance>(run[v], EachLane{}));
    } else if (!(v & Distance / kLanes)) {
      const Floats low = run[v], high = run[v + Distance / kLanes];
      run[v] = low + high, run[v + Distance / kLanes] = low - high;
    }
  }
  if constexpr (2 * Distance < kRotatedRun) rotate_run<2 * Distance>(run);
}

enum class Side { kWeights, kActivations };

// Quantises `count` values, which are whole runs and at most one block, and returns their scale.
// `value_at(i)` loads the vector that starts with value i.
template <Side Of, class Load>
ROLLOUT_INLINE float quantise_int8_block(Load value_at, int count, int8_t* codes) {
  Floats rotated[kScaleBlock / kLanes];
  Ints peaks = least_peak();
  for (int first = 0; first < count; first += kRotatedRun) {
    Floats run[kRunVectors];
    ROLLOUT_UNROLL
    for (int v = 0; v < kRunVectors; ++v) run[v] = value_at(first + v * kLanes);
    rotate_run(run);
    ROLLOUT_UNROLL
    for (int v = 0; v < kRunVectors; ++v) {
      peaks = higher_peak(peaks, rotated[first / kLanes + v] = run[v]);
      if (Of == Side::kActivations)
        peaks = higher_peak(peaks, run[v] + partners<1>(run[v], EachLane{}));
    }
  }
  const float peak = highest_peak(peaks), factor = 1 / peak * 127;
  int32_t wide[kScaleBlock];
  for (int i = 0; i < count; i += kLanes) {
    // Adding 1.5 * 2^23 rounds to an integer, which it leaves in the low bits.
    const Floats anchored = rotated[i / kLanes] * factor + 0x1.8p23f;
    memcpy(wide + i, &anchored, sizeof anchored);
  }
  for (int first = 0; first < count; first += kRotatedRun) {
    for (int i = first; i < first + kRotatedRun; ++i) codes[i] = int8_t(wide[i]);
  }
  const float scale = peak * float(1 / (127 * 4 * M_SQRT2));  // the root of kRotatedRun
  return scale + (scale - scale);                             // turns infinity into NaN
}

}  // namespace
}  // namespace rollout
