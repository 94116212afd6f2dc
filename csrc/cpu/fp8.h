// Quantises whole matrices, and widens them again.
#pragma once

#include "cpu/buffer.h"
#include "cpu/device.h"

namespace rollout {

// Blocks of `height` by `width` share a scale; each is 1 or kScaleBlock.
struct Fp8Matrix {
  Grid<uint8_t> codes;
  Grid<float> scales;
  int height, width;
};

void quantise(Device& device, Grid<float> values, const Fp8Matrix& result);
void dequantise(Device& device, Grid<float> result, const Fp8Matrix& matrix);

}  // namespace rollout
