// The inner loop of a product with so few rows that memory limits it.
//
// A core reads up to half as much again if its prefetcher follows several streams. So the
// accumulators that more rows would take go to more panels, and the loop reads a line of each.
#pragma once

#include "cpu/simd/panels.h"

namespace rollout {
namespace {

constexpr int kStreamedRows = 3;
constexpr int kMostStreams = 6;  // more are no faster

constexpr int streamed_panels(int rows) {
  return kMatmulRows / rows < kMostStreams ? kMatmulRows / rows : kMostStreams;
}

int panels_per_task(int rows) { return rows <= kStreamedRows ? streamed_panels(rows) : kMostRuns; }

// Calls function(Constant<rows>, Constant<panels>).
template <class Function>
ROLLOUT_INLINE void with_streamed_shape(int rows, int panels, Function function) {
  with_constant<kStreamedRows>(rows, [&](auto height) {
    with_constant<streamed_panels(decltype(height)::value)>(
        panels, [&](auto count) { function(height, count); });
  });
}

// `data` is the first step of the first panel, and `sums` is [panel][row][2].
template <int Rows, int Count, class Reader>
__attribute__((noinline)) void stream_steps(const float* x, int64_t stride, const char* data,
                                            int64_t apart, int steps, Floats* sums) {
  constexpr int kLeadBytes = 512, kLineSteps = ceil_div(kCacheLine, Reader::kBytes);
  Tile<Rows, Reader> tiles[Count] = {};
  const auto add_steps = [&](auto depth) __attribute__((always_inline)) {
    constexpr int kDepth = decltype(depth)::value;
    ROLLOUT_UNROLL
    for (int p = 0; p < Count; ++p) {
      const char* rows = data + p * apart;
      ROLLOUT_UNROLL
      for (int line = 0; line < Reader::kBytes; line += kCacheLine)
        __builtin_prefetch(rows + kLeadBytes + line);
      ROLLOUT_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        tiles[p].add_step([&](int r) { return x + r * stride + k; }, rows + k * Reader::kBytes, {});
      }
      asm("" : "+r"(x));  // each panel loads the activations again, as no register is left for them
    }
    x += kDepth, data += kDepth * Reader::kBytes;
  };
  for (; steps >= kLineSteps; steps -= kLineSteps) add_steps(Constant<kLineSteps>{});
  for (; steps > 0; --steps) add_steps(Constant<1>{});
  ROLLOUT_UNROLL
  for (int p = 0; p < Count; ++p) {
    tiles[p].for_each([&](Floats sum, int r, int v) { sums[2 * (p * Rows + r) + v] = sum; });
  }
}

}  // namespace
}  // namespace rollout
