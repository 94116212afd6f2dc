// The row-wise kernels that only a trainer's pass needs.
#pragma once

#include "cpu/simd/activations.h"

namespace rollout {
namespace {

void swiglu_backward(Epilogue epilogue, const float* halves, const float* dy, int size,
                     float* dhalves) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    const Floats gate = load_some(halves + i, count), up = load_some(halves + size + i, count);
    const Floats sigmoid = times_sigmoid(splat(1), logit_of(epilogue, gate));
    const Floats steepness = gate * logit_slope(epilogue, gate);
    const Floats opened = load_some(dy + i, count) * sigmoid;
    store_some(dhalves + i, opened * up * fma(steepness, 1.f - sigmoid, splat(1)), count);
    store_some(dhalves + size + i, opened * gate, count);
  }
}

void rms_norm_backward(const float* x, const float* weight, const float* dy, int size, float eps,
                       float* __restrict dx, float* __restrict dweight) {
  Floats squares{}, products{};
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    const Floats v = load_some(x + i, count);
    squares = fma(v, v, squares);
    products = fma(v, load_some(dy + i, count) * load_some(weight + i, count), products);
  }
  const float scale = 1 / sqrtf(sum_lanes(squares) / size + eps);
  const float along = sum_lanes(products) / size * scale;
  for (int i = 0; i < size; ++i) {
    const float unit = x[i] * scale;
    dx[i] = (dy[i] * weight[i] - unit * along) * scale;
    dweight[i] += dy[i] * unit;
  }
}

}  // namespace
}  // namespace rollout
