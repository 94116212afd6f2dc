// The activations, each of which is a value times a sigmoid.
#pragma once

#include "cpu/simd/vector.h"

namespace rollout {
namespace {

// GELU's tanh approximation is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = M_2_SQRTPI * M_SQRT2, kGeluCubic = 0.044715 * kGeluLinear;

ROLLOUT_INLINE Floats times_sigmoid(Floats x, Floats logit) {
  const Floats decay = exp_nonpositive(logit < 0 ? logit : -logit);
  return (logit < 0 ? x * decay : x) / (decay + 1.f);
}

ROLLOUT_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// The argument of the sigmoid in a gate's activation.
ROLLOUT_INLINE Floats logit_of(Epilogue epilogue, Floats gate) {
  if (epilogue == Epilogue::kSwiglu) return gate;
  return gate * fma(gate * gate, splat(kGeluCubic), splat(kGeluLinear));
}

// Its derivative.
ROLLOUT_INLINE Floats logit_slope(Epilogue epilogue, Floats gate) {
  if (epilogue == Epilogue::kSwiglu) return splat(1);
  return fma(gate * gate, splat(3 * kGeluCubic), splat(kGeluLinear));
}

ROLLOUT_INLINE Floats gated(Epilogue epilogue, Floats gate, Floats up) {
  return times_sigmoid(gate, logit_of(epilogue, gate)) * up;
}

// It has the bits of a gated product's epilogue, which is finish_tile.
inline void swiglu(Epilogue epilogue, const float* halves, int size, float* y) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    const Floats gate = load_some(halves + i, count), up = load_some(halves + size + i, count);
    store_some(y + i, gated(epilogue, gate, up), count);
  }
}

inline void sigmoid_gate(const float* x, const float* gate, int size, float* y) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    store_some(y + i, times_sigmoid(load_some(x + i, count), load_some(gate + i, count)), count);
  }
}

}  // namespace
}  // namespace rollout
