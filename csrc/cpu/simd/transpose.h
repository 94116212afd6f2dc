// Transposes a square of words in registers.
#pragma once

#include <utility>

#include "cpu/simd/vector.h"

namespace rollout {
namespace {

using EachLane = std::make_integer_sequence<int, kLanes>;

// Trades the blocks of `Size` lanes that lie off the diagonal.
template <int Size, int... Lane>
ROLLOUT_INLINE void trade_blocks(Words& upper, Words& lower, std::integer_sequence<int, Lane...>) {
  const Words a = upper, b = lower;
  upper = Words{(Lane & Size ? b[Lane & ~Size] : a[Lane])...};
  lower = Words{(Lane & Size ? b[Lane] : a[Lane | Size])...};
}

template <int Size = kLanes / 2>
ROLLOUT_INLINE void transpose(Words (&square)[kLanes]) {
  ROLLOUT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & Size)) trade_blocks<Size>(square[i], square[i | Size], EachLane{});
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

}  // namespace
}  // namespace rollout
