// Products of quantised weights and activations. Each block of inputs is summed alone, and then
// scaled and added to the totals.
//
// `Row` is the format's reader of a panel, Fp8Row or Int8Row. A row of activations has the words
// that it broadcasts and, from `Row::scales_start` on, `Row::kScaleWords` for each block.
#pragma once

#include "cpu/simd/panels.h"
#include "cpu/simd/streaming.h"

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
      : weights_(weights), x_(x), stride_(weights.operand_stride) {}

  void multiply(PanelSet panels, int rows, float* y) const {
    if (rows <= kStreamedRows) {
      return with_streamed_shape(rows, panels.count, [&](auto height, auto count) {
        stream_panels<decltype(height)::value, decltype(count)::value>(panels, y);
      });
    }
    for (int p = 0; p < panels.count; ++p) multiply_panel(panel_at(panels, p), rows, y);
  }

 private:
  static constexpr int kBlockSteps = kScaleBlock / Row::kInputs;
  static constexpr int kLeadBytes = 8192;
  static constexpr int kMostRows = 96;  // their totals stay in L1, beside a widened block

  struct Block {
    int index, steps;
    const char* codes;
    Floats scales[2] = {};
  };

  ROLLOUT_INLINE Block block_at(int panel, Leaf leaf, int start) const {
    const int index = start / kScaleBlock, inputs = min(kScaleBlock, leaf.end - start);
    Block block{index, int(ceil_div(inputs, Row::kInputs)),
                Row::codes_of(start_of(weights_, panel), index)};
    Row::read_scales(weights_, panel, index, block.scales);
    return block;
  }

  // Returns what adds one of a block's sums to its total, in a tile whose first row is `x`.
  ROLLOUT_INLINE auto adding_to(Floats* totals, const Block& block, const float* x) const {
    const float* scales = x + Row::scales_start(weights_.inputs) + block.index * Row::kScaleWords;
    return [totals, scales, block, stride = stride_](Floats sum, int r, int v) {
      const float* scale = scales + r * stride;
      Floats& total = totals[2 * r + v];
      total = fma(Row::value_of(sum, scale), block.scales[v] * *scale, total);
    };
  }

  template <int Rows, int Count>
  void stream_panels(PanelSet panels, float* y) const {
    const auto sum_leaf = [&](Leaf leaf, Floats* totals) {
      ROLLOUT_UNROLL
      for (int i = 0; i < Count * 2 * Rows; ++i) totals[i] = Floats{};
      for (int start = leaf.begin; start < leaf.end; start += kScaleBlock) {
        const Block first = block_at(panels.first, leaf, start);
        Floats sums[Count * 2 * Rows];
        stream_steps<Rows, Count, Row>(x_ + first.index * kBlockSteps, stride_, first.codes,
                                       panels.step * weights_.panel_bytes, first.steps, sums);
        for (int p = 0; p < Count; ++p) {
          const Block block = block_at(panel_at(panels, p), leaf, start);
          const auto add = adding_to(totals + p * 2 * Rows, block, x_);
          ROLLOUT_UNROLL
          for (int i = 0; i < 2 * Rows; ++i) add(sums[p * 2 * Rows + i], i / 2, i % 2);
        }
      }
    };
    TreeSums<Count, Rows>(weights_, panels, Rows, sum_leaf).finish(y);
  }

  // Rows for several tiles share the widening of each block. One tile widens it in registers.
  void multiply_panel(int panel, int rows, float* y) const {
    const char* data = start_of(weights_, panel);
    const int passes = ceil_div(rows, kMatmulRows);
    const bool widens = passes > 1 && Row::kBytes < WidenedRow<Row>::kBytes;
    Lookahead lookahead = passes == 1 ? Lookahead(data + kLeadBytes, 1)
                                      : Lookahead(data + weights_.panel_bytes,
                                                  passes * WidenedRow<Row>::kBytes / Row::kBytes);
    const int height = ceil_div(rows, ceil_div(rows, kMostRows));
    for (int first = 0; first < rows; first += height) {
      const int count = min(height, rows - first);
      const auto sum_leaf = [&](Leaf leaf, Floats* totals) {
        memset(totals, 0, 2 * count * sizeof(Floats));
        for (int start = leaf.begin; start < leaf.end; start += kScaleBlock) {
          const Block block = block_at(panel, leaf, start);
          widens ? add_widened_block(block, first, count, lookahead, totals)
                 : add_block<Row>(block, first, count, lookahead, totals);
        }
      };
      TreeSums<1, kMostRows>(weights_, {panel, 1, 1}, count, sum_leaf)
          .finish(y + first * weights_.result_stride);
    }
  }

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
    tile.for_each(adding_to(totals, block, x));
  }

  const Panels& weights_;
  const float* const x_;
  const int64_t stride_;
};

}  // namespace
}  // namespace rollout
