// Everything that depends on how a panel holds int8 weights. A processor's dot product instruction
// changes only these kernels, so a file under isa/ can compile them alone.
#pragma once

#include "cpu/simd/block_product.h"
#include "cpu/simd/int8_row.h"

namespace rollout {
namespace {

// Weights are quantised from bfloat16, so fp32 master weights and their copy give the same codes.
template <ElementType From>
ROLLOUT_INLINE Floats load_weights(const uint8_t* row, int first) {
  const uint8_t* source = row + first * bytes_of(From);
  // The rows of a run are too short and too many for the hardware to follow.
  __builtin_prefetch(source + 4 * kScaleBlock);
  if constexpr (From == ElementType::kFloat32) return Floats(to_bfloat16(load(source)) << 16);
  return widen_bfloat16(load<Shorts>(source));
}

template <ElementType From>
void pack_int8_from(const LaneRun& run, int inputs) {
  const Ints lane = lane_indices() - run.first_lane;
  const Words mask = Words((lane >= 0) & (lane < run.rows));
  alignas(kCacheLine) int8_t codes[kLanes][kScaleBlock] = {};
  float scales[kLanes] = {};
  uint8_t* block = run.panel;
  for (int first = 0; first < inputs; first += kScaleBlock, block += Int8Row::kBlockBytes) {
    const int count = min(kScaleBlock, inputs - first);
    for (int row = 0; row < run.rows; ++row) {
      const uint8_t* source = run.source + (int64_t(row) * inputs + first) * bytes_of(From);
      const auto weights_at = [source](int i) { return load_weights<From>(source, i); };
      const int at = run.first_lane + row;
      scales[at] = quantise_int8_block<Side::kWeights>(weights_at, count, codes[at]);
    }
    store_masked(block + run.half * sizeof(Words), load<Words>(scales), mask);
    for (int start = 0; start < count; start += sizeof(Words)) {
      Words square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = load<Words>(codes[i] + start);
      transpose(square);
      for (int i = 0, input = start; i < kLanes && input < count; ++i, input += 4) {
        uint8_t* step = block + Int8Row::kScaleBytes + input * 2 * kLanes;
        store_masked(step + run.half * sizeof(Words),
                     square[i] ^ Int8Row::kWeightOffset * 0x01010101u, mask);
      }
    }
  }
}

void pack_int8(const Panels& weights, const LaneRun& run) {
  constexpr auto kSingle = ElementType::kFloat32, kBrain = ElementType::kBFloat16;
  (run.type == kSingle ? pack_int8_from<kSingle> : pack_int8_from<kBrain>)(run, weights.inputs);
}

int64_t int8_operand_size(const Panels& weights) {
  return Int8Row::scales_start(weights.inputs) +
         Int8Row::kScaleWords * ceil_div(weights.inputs, kScaleBlock);
}

void quantise_int8_operand(const Panels& weights, const float* x, float* y) {
  const int size = weights.inputs;
  float* scale = y + Int8Row::scales_start(size);
  for (int first = 0; first < size; first += kScaleBlock, scale += Int8Row::kScaleWords) {
    const int count = min(kScaleBlock, size - first);
    int8_t* codes = reinterpret_cast<int8_t*>(y) + first;
    const auto value_at = [&](int i) { return load(x + first + i); };
    *scale = quantise_int8_block<Side::kActivations>(value_at, count, codes);
    int32_t excess = 0;
    for (int i = 0; i < count; ++i) excess += Int8Row::kWeightOffset * codes[i];
    memcpy(scale + 1, &excess, sizeof excess);
  }
}

void matmul_int8(const Panels& weights, PanelSet panels, const float* x, int rows, float* y) {
  BlockProduct<Int8Row>(weights, x).multiply(panels, rows, y);
}

constexpr ProductKernels kInt8Products = {
    pack_int8, nullptr, int8_operand_size, quantise_int8_operand, panels_per_task, matmul_int8};

}  // namespace
}  // namespace rollout
