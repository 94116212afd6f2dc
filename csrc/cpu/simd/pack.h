// Packs rows of weights into a panel, a square of kLanes rows and inputs at a time.
#pragma once

#include "cpu/simd/fp8_row.h"
#include "cpu/simd/transpose.h"

namespace rollout {
namespace {

// A lane for each value, holding its bits in the type `To`.
template <ElementType From, ElementType To>
ROLLOUT_INLINE Words load_as(const uint8_t* source) {
  if constexpr (From == ElementType::kFloat32) {
    return To == From ? load<Words>(source) : to_bfloat16(load(source));
  } else if constexpr (From == ElementType::kFp8) {
    return __builtin_convertvector(load<Bytes>(source), Words);
  } else {
    return __builtin_convertvector(load<Shorts>(source), Words) << (To == From ? 0 : 16);
  }
}

// Writes one of an input's two vectors of outputs (see Panels).
template <ElementType To>
ROLLOUT_INLINE void store_half(uint8_t* panel, int64_t input, int half, Words bits, Words mask) {
  [[maybe_unused]] uint8_t* target = panel + input * 2 * kLanes * bytes_of(To);
  if constexpr (To == ElementType::kFloat32) {
    store_masked(target + half * sizeof(Words), bits, mask);
  } else if constexpr (To == ElementType::kBFloat16) {
    store_masked(target, bits << 16 * half, (mask & 0xffff) << 16 * half);
  } else if constexpr (To == ElementType::kFp8) {
    Fp8Row::write(panel, input, half, bits, mask);
  } else {
    store_masked(target + half * sizeof(Shorts), __builtin_convertvector(bits, Shorts),
                 __builtin_convertvector(mask, Shorts));
  }
}

template <ElementType From, ElementType To>
void pack_as(const LaneRun run, int inputs) {
  constexpr int kFromBytes = bytes_of(From);
  const uint8_t* rows[kLanes];
  Words mask{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int row = lane - run.first_lane;
    const bool written = row >= 0 && row < run.rows;
    rows[lane] = run.source + int64_t(written ? row : 0) * inputs * kFromBytes;
    mask[lane] = written ? ~0u : 0;
  }

  Words square[kLanes];
  int first = 0;
  for (; first + kLanes <= inputs; first += kLanes) {
    ROLLOUT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      // The rows are too short and too many for the hardware to see that the next run follows.
      __builtin_prefetch(rows[0] + (int64_t(inputs + first) * kLanes + i * kLanes) * kFromBytes);
      square[i] = load_as<From, To>(rows[i] + first * kFromBytes);
    }
    transpose(square);
    ROLLOUT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      store_half<To>(run.panel, first + i, run.half, square[i], mask);
    }
  }
  for (; first < inputs; ++first) {
    uint8_t column[kLanes * kFromBytes];
    for (int i = 0; i < kLanes; ++i) {
      memcpy(column + i * kFromBytes, rows[i] + first * kFromBytes, kFromBytes);
    }
    store_half<To>(run.panel, first, run.half, load_as<From, To>(column), mask);
  }
}

void pack(const Panels& weights, const LaneRun& run) {
  constexpr auto kSingle = ElementType::kFloat32, kBrain = ElementType::kBFloat16,
                 kHalf = ElementType::kFloat16, kByte = ElementType::kFp8;
  const bool same = run.type == weights.type;
  switch (weights.type) {
    case kSingle:
      return (same ? pack_as<kSingle, kSingle> : pack_as<kBrain, kSingle>)(run, weights.inputs);
    case kBrain:
      return (same ? pack_as<kBrain, kBrain> : pack_as<kSingle, kBrain>)(run, weights.inputs);
    case kHalf:
      return pack_as<kHalf, kHalf>(run, weights.inputs);
    case kByte:
      return pack_as<kByte, kByte>(run, weights.inputs);
    case ElementType::kInt8:
      return;
  }
}

}  // namespace
}  // namespace rollout
