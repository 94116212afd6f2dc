// RMSNorm of one row.
#pragma once

#include "cpu/simd/vector.h"

namespace rollout {
namespace {

void rms_norm(const float* x, const float* weight, int size, float eps, float* y) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats v = load_some(x + i, size - i);
    squares = fma(v, v, squares);
  }
  const float scale = 1 / sqrtf(sum_lanes(squares) / size + eps);
  for (int i = 0; i < size; ++i) y[i] = x[i] * scale * weight[i];
}

void add_rms_norm(const float* x, float* residual, const float* weight, int size, float eps,
                  float* y) {
  if (x) {
    for (int i = 0; i < size; ++i) residual[i] += x[i];
  }
  rms_norm(residual, weight, size, eps, y);
}

}  // namespace
}  // namespace rollout
