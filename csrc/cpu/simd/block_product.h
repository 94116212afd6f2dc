// Products of quantised weights and activations. Each block of inputs is summed alone, and then
// scaled and added to the totals.
//
// `Row` is the format's reader of a panel, Fp8Row or Int8Row. A row of activations has the words
// that it broadcasts and, from `Row::scales_start` on, `Row::kScaleWords` for each block.
#pragma once

#include "cpu/simd/panels.h"

namespace rollout {
namespace {

// A step of a panel that was widened beforehand.
template <class Row>
struct WidenedRow : Row {
  static constexpr int kBytes = 2 * sizeof(Floats);
  static ROLLOUT_INLINE void read(const char* row, Floats* out) {
    PlainRow<ElementType::kFloat32, 2>::read(row, out);
  }
};

template <class Row>
class BlockProduct {
 public:
  BlockProduct(const Panels& weights, const float* x)
      : weights_(weights), x_(x), stride_(operand_size(weights.type, weights.inputs)) {}

  // Rows for several tiles share the widening of each block. One tile widens it in registers.
  void multiply(int panel, int rows, float* y) const {
    const char* data = weights_.data + panel * weights_.panel_bytes;
    const int passes = ceil_div(rows, kMatmulRows);
    const bool widens = passes > 1 && Row::kBytes < WidenedRow<Row>::kBytes;
    Lookahead lookahead = passes == 1 ? Lookahead(data + kLeadBytes, 1)
                                      : Lookahead(data + weights_.panel_bytes,
                                                  passes * WidenedRow<Row>::kBytes / Row::kBytes);
    const int height = ceil_div(rows, ceil_div(rows, kMostRows));
    for (int first = 0; first < rows; first += height) {
      const int count = min(height, rows - first);
      const TreeSums<2 * kMostRows> tree(weights_, panel, 1, count, [&](Leaf leaf, Floats* totals) {
        memset(totals, 0, 2 * count * sizeof(Floats));
        for (int start = leaf.begin; start < leaf.end; start += kScaleBlock) {
          const int index = start / kScaleBlock,
                    steps = ceil_div(min(kScaleBlock, leaf.end - start), Row::kInputs);
          Block block{index, steps, Row::codes_of(data, index)};
          Row::read_scales(weights_, panel, index, block.scales);
          widens ? add_widened_block(block, first, count, lookahead, totals)
                 : add_block<Row>(block, first, count, lookahead, totals);
        }
      });
      finish_tile(weights_, panel, tree.result(), count, y + first * weights_.result_stride);
    }
  }

 private:
  static constexpr int kBlockSteps = kScaleBlock / Row::kInputs;
  // Widening leaves time to prefetch, so even one row gains nothing from reading panels in turn.
  static constexpr int kLeadBytes = 8192;
  static constexpr int kMostRows = 96;  // their totals stay in L1, beside a widened block

  struct Block {
    int index, steps;
    const char* codes;
    Floats scales[2] = {};
  };

  void add_widened_block(Block block, int first_row, int rows, Lookahead& lookahead,
                         Floats* totals) const {
    Floats widened[kBlockSteps][2];
    for (int k = 0; k < block.steps; ++k) Row::read(block.codes + k * Row::kBytes, widened[k]);
    block.codes = reinterpret_cast<const char*>(widened);
    add_block<WidenedRow<Row>>(block, first_row, rows, lookahead, totals);
  }

  template <class Reader>
  void add_block(const Block& block, int first_row, int rows, Lookahead& lookahead,
                 Floats* totals) const {
    for_each_tile<kMatmulRows>(rows, [&](auto height, int first) {
      add_tile<decltype(height)::value, Reader>(block, x_ + (first_row + first) * stride_,
                                                lookahead, totals + 2 * first);
    });
  }

  // Not inlined, so that the register allocator sees this loop alone.
  template <int Rows, class Reader>
  __attribute__((noinline)) void add_tile(const Block& block, const float* x, Lookahead& lookahead,
                                          Floats* totals) const {
    Tile<Rows, Reader> tile;
    tile.clear();
    tile.accumulate(x + block.index * kBlockSteps, stride_, block.codes, block.steps, lookahead);
    const float* scales = x + Row::scales_start(weights_.inputs) + block.index * Row::kScaleWords;
    const int64_t stride = stride_;
    const Floats of_weights[2] = {block.scales[0], block.scales[1]};
    tile.for_each([&](Floats sum, int r, int v) {
      const float* scale = scales + r * stride;
      Floats& total = totals[2 * r + v];
      total = fma(Row::value_of(sum, scale), of_weights[v] * *scale, total);
    });
  }

  const Panels& weights_;
  const float* const x_;
  const int64_t stride_;
};

}  // namespace
}  // namespace rollout
