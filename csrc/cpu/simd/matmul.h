// Products with packed weights, and the embedding lookup that reads the same panels.
#pragma once

#include "cpu/simd/fp8_matmul.h"
#include "cpu/simd/panels.h"

namespace rollout {
namespace {

template <int Rows, class Reader>
void stream_panels(const Panels& weights, int first, int count, const float* x, float* y) {
  Floats sums[kStreamedPanels][2 * Rows];
  stream_steps<Rows, Reader>(weights, first, count, x, weights.inputs, 0, weights.inputs, sums);
  for (int p = 0; p < count; ++p) finish_tile(weights, first + p, sums[p], Rows, y);
}

// Many rows are bound by arithmetic: they pass over one panel while the next one is fetched.
template <class Reader>
void multiply_panel(const Panels& weights, int panel, const float* x, int rows, float* y) {
  const char* data = weights.data + panel * weights.panel_bytes;
  const int passes = ceil_div(rows, kMatmulRows), inputs = weights.inputs;
  Lookahead lookahead(data + (passes == 1 ? kLatencyBytes : weights.panel_bytes), passes);
  for_each_tile<kMatmulRows>(rows, [&](auto height, int64_t first) {
    constexpr int kRows = decltype(height)::value;
    Floats sums[2 * kRows];
    multiply_tile<kRows, Reader>(x + first * inputs, inputs, data, inputs, lookahead, sums);
    finish_tile(weights, panel, sums, kRows, y + first * weights.outputs);
  });
}

int panels_per_task(int rows) { return rows <= kStreamedRows ? kStreamedPanels : 1; }

void matmul(const Panels& weights, int first, int count, const float* x, int rows, float* y) {
  with_type(weights.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    if constexpr (kType == ElementType::kFp8) {
      const Fp8Product product(weights, x);
      if (rows > kStreamedRows) return product.multiply(first, rows, y);
      with_constant<kStreamedRows>(
          rows, [&](auto height) { product.stream<decltype(height)::value>(first, count, y); });
    } else {
      if (rows > kStreamedRows) return multiply_panel<PanelRow<kType>>(weights, first, x, rows, y);
      with_constant<kStreamedRows>(rows, [&](auto height) {
        stream_panels<decltype(height)::value, PanelRow<kType>>(weights, first, count, x, y);
      });
    }
  });
}

void embed(const Panels& weights, int token, float* y) {
  const char* data = weights.data + token / (2 * kLanes) * weights.panel_bytes;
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
