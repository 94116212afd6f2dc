// Products in FP8. Each block of inputs is summed alone, then scaled and added to the totals.
//
// A row of activations has a float's room for each input, which Fp8Row fills as it needs, and then
// the scales of its groups.
#pragma once

#include "cpu/simd/fp8_row.h"
#include "cpu/simd/panels.h"

namespace rollout {
namespace {

constexpr int kBlockSteps = kFp8Block / Fp8Row::kInputs;
// Widening leaves time to prefetch, so even one row gains nothing from reading panels in turn.
constexpr int kLeadBytes = 8192;
constexpr int kWidenedRows = 8 * kMatmulRows;  // their totals stay in L1, beside a widened block

void quantise_operand(const float* x, int size, float* y) {
  for (int first = 0; first < size; first += kFp8Block) {
    const int width = min(kFp8Block, size - first);
    uint8_t codes[kFp8Block];
    y[size + first / kFp8Block] = quantise_block(x + first, 1, width, width, codes);
    Fp8Row::write_factors(codes, width, y + first / Fp8Row::kInputs);
  }
}

class Fp8Product {
 public:
  Fp8Product(const Panels& weights, const float* x)
      : weights_(weights),
        x_(x),
        stride_(fp8_operand_size(weights.inputs)),
        steps_(ceil_div(weights.inputs, Fp8Row::kInputs)) {}

  // Rows for several tiles share the widening of each block. One tile widens it in registers.
  void multiply(int panel, int rows, float* y) const {
    const char* data = weights_.data + panel * weights_.panel_bytes;
    const int passes = ceil_div(rows, kMatmulRows);
    Lookahead lookahead = passes == 1 ? Lookahead(data + kLeadBytes, 1)
                                      : Lookahead(data + weights_.panel_bytes,
                                                  passes * WidenedFp8Row::kBytes / Fp8Row::kBytes);
    const int height = ceil_div(rows, ceil_div(rows, kWidenedRows));
    for (int first = 0; first < rows; first += height) {
      const int count = min(height, rows - first);
      Floats totals[2 * kWidenedRows], widened[kBlockSteps][2];
      memset(totals, 0, 2 * count * sizeof(Floats));
      for (int step = 0; step < steps_; step += kBlockSteps) {
        const char* block = data + int64_t(step) * Fp8Row::kBytes;
        if (passes == 1) {
          add_block<Fp8Row>(panel, step, block, first, count, lookahead, totals);
          continue;
        }
        for (int k = 0, end = depth(step); k < end; ++k) {
          Fp8Row::read(block + k * Fp8Row::kBytes, widened[k]);
        }
        add_block<WidenedFp8Row>(panel, step, widened, first, count, lookahead, totals);
      }
      finish_tile(weights_, panel, totals, count, y + int64_t(first) * weights_.outputs);
    }
  }

 private:
  struct Scales {
    Floats vectors[2];
  };

  int depth(int step) const { return min(kBlockSteps, steps_ - step); }

  template <class Reader>
  void add_block(int panel, int step, const void* block, int first_row, int rows,
                 Lookahead& lookahead, Floats* totals) const {
    const Scales scales = scales_of(panel, step);
    for_each_tile<kMatmulRows>(rows, [&](auto height, int first) {
      constexpr int kRows = decltype(height)::value;
      Floats sums[2 * kRows];
      const float* x = x_ + int64_t(first_row + first) * stride_ + step;
      multiply_tile<kRows>(x, stride_, block, depth(step), Reader{}, lookahead, sums);
      add_scaled(scales, step, first_row + first, kRows, sums, totals + 2 * first);
    });
  }

  ROLLOUT_INLINE Scales scales_of(int panel, int step) const {
    const float* table = weights_.scales + step / kBlockSteps;
    Scales scales;
    for (int v = 0; v < 2; ++v) {
      const int32_t* first = weights_.first_scales + (2 * panel + v) * kLanes;
      Floats scale = splat(table[first[0]]);
      // They never fall, so equal ends mean that no block of rows ends inside the vector.
      if (__builtin_expect(first[0] != first[kLanes - 1], 0)) {
        float lanes[kLanes];
        for (int i = 0; i < kLanes; ++i) lanes[i] = table[first[i]];
        scale = load(lanes);
      }
      scales.vectors[v] = scale * Fp8Row::kUnit;
    }
    return scales;
  }

  ROLLOUT_INLINE void add_scaled(const Scales& scales, int step, int64_t first_row, int rows,
                                 const Floats* sums, Floats* totals) const {
    const float* row_scale = x_ + first_row * stride_ + weights_.inputs + step / kBlockSteps;
    for (int i = 0; i < 2 * rows; ++i) {
      totals[i] = fma(sums[i], scales.vectors[i % 2] * row_scale[i / 2 * stride_], totals[i]);
    }
  }

  const Panels& weights_;
  const float* const x_;
  const int64_t stride_;
  const int steps_;
};

}  // namespace
}  // namespace rollout
