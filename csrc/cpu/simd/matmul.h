// Products with packed weights, and the embedding lookup that reads the same panels.
#pragma once

#include "cpu/simd/block_product.h"
#include "cpu/simd/fp8_row.h"
#include "cpu/simd/unscaled_product.h"

namespace rollout {
namespace {

int64_t operand_size(const Panels& weights) {
  return weights.type == ElementType::kFp8 ? fp8_operand_size(weights.inputs) : weights.inputs;
}

// A processor without bfloat16 arithmetic only rounds. Products of such values are exact in fp32.
void round_operand(const Panels& weights, const float* x, float* y) {
  for (int i = 0; i < weights.inputs; i += kLanes) {
    const int count = weights.inputs - i;
    store_some(y + i, Floats(to_bfloat16(load_some(x + i, count)) << 16), count);
  }
}

void matmul(const Panels& weights, PanelSet panels, const float* x, int rows, float* y) {
  with_type(weights.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    if constexpr (kType == ElementType::kFp8) {
      BlockProduct<Fp8Row>(weights, x).multiply(panels, rows, y);
    } else {
      multiply_unscaled<PanelRow<kType>>(weights, panels, x, rows, y);
    }
  });
}

void embed(const Panels& weights, int token, float* y) {
  const char* data = start_of(weights, token / (2 * kLanes));
  const int column = token % (2 * kLanes);
  with_type(weights.type, [&](auto type) {
    using Reader = PanelRow<decltype(type)::value>;
    for (int k = 0; k < weights.inputs; ++k) {
      Floats row[2];
      Reader::read(data + int64_t(k) * Reader::kBytes, row);
      y[k] = row[column / kLanes][column % kLanes];
    }
  });
}

}  // namespace
}  // namespace rollout
