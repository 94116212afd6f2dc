// Puts weights and activations into the pairs that Bfloat16Row describes, and reads weights back.
#pragma once

#include "cpu/simd/bfloat16_row.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/transpose.h"

namespace rollout {
namespace {

static_assert(kBfloat16Run == 2 * kLanes, "a vector of pairs is one run");

// Calls function(first input, inputs, first step) for each run. A leaf's last may be short.
template <class Function>
ROLLOUT_INLINE void for_each_run(const Panels& weights, Function function) {
  for (int index = 0; index < weights.all_leaves.count; ++index) {
    const Leaf leaf = weights.all_leaves.leaves[index];
    for (int first = leaf.begin; first < leaf.end; first += kBfloat16Run) {
      function(first, min(kBfloat16Run, leaf.end - first),
               int64_t(leaf.padded_begin + first - leaf.begin) / 2);
    }
  }
}

ROLLOUT_INLINE Words load_pairs(const uint8_t* source, ElementType type, int count) {
  uint8_t padded[kBfloat16Run * sizeof(float)];
  if (__builtin_expect(count < kBfloat16Run, 0)) {
    memset(padded, 0, sizeof padded);
    source = static_cast<uint8_t*>(memcpy(padded, source, count * bytes_of(type)));
  }
  if (type == ElementType::kBFloat16) return load<Words>(source);
  const Shorts halves[2] = {
      __builtin_convertvector(to_bfloat16(load(source)), Shorts),
      __builtin_convertvector(to_bfloat16(load(source + sizeof(Floats))), Shorts)};
  return load<Words>(halves);
}

// An odd number of cache lines, so that a tile's rows never all fall into one set of the cache.
int64_t paired_operand_size(const Panels& weights) {
  return (weights.padded_inputs / kBfloat16Run | 1) * kLanes;
}

void pair_operand(const Panels& weights, const float* x, float* y) {
  for_each_run(weights, [&](int first, int count, int64_t step) {
    const auto* source = reinterpret_cast<const uint8_t*>(x + first);
    store(y + step, Floats(load_pairs(source, ElementType::kFloat32, count)));
  });
}

void pack_pairs(const Panels& weights, const LaneRun& run) {
  const Ints lane = lane_indices() - run.first_lane;
  const Words mask = Words((lane >= 0) & (lane < run.rows));
  for_each_run(weights, [&](int first, int count, int64_t step) {
    Words square[kLanes] = {};
    for (int64_t row = 0; row < run.rows; ++row) {
      const uint8_t* source = run.source + (row * weights.inputs + first) * bytes_of(run.type);
      square[run.first_lane + row] = load_pairs(source, run.type, count);
    }
    transpose(square);
    uint8_t* steps = run.panel + step * Bfloat16Row::kBytes + run.half * sizeof(Words);
    for (int i = 0; i < kLanes; ++i) store_masked(steps + i * Bfloat16Row::kBytes, square[i], mask);
  });
}

void embed_pairs(const Panels& weights, int token, float* y) {
  const char* column = start_of(weights, token / (2 * kLanes)) + token % (2 * kLanes) * 4;
  for_each_run(weights, [&](int first, int count, int64_t step) {
    for (int i = 0; i < count; ++i) {
      const char* pair = column + (step + i / 2) * Bfloat16Row::kBytes;
      const uint32_t bits = uint32_t(load<uint16_t>(pair + i % 2 * 2)) << 16;
      y[first + i] = load<float>(&bits);
    }
  });
}

}  // namespace
}  // namespace rollout
