// Products with packed weights, and the embedding lookup that reads the same panels.
#pragma once

#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Two accumulators a row, beside two weight vectors, a broadcast and a mask.
constexpr int kMatmulRows = kLanes == 16 ? 12 : 6;
constexpr int kStreamedRows = 3, kStreamedPanels = 6;

ROLLOUT_INLINE Floats silu(Floats x) {
  const Floats decay = exp_nonpositive(x < 0 ? x : -x);
  return (x < 0 ? x * decay : x) / (decay + 1.f);
}

// Adds the bias to a finished tile, applies the gate, and writes the columns that exist.
void finish_tile(const Panels& weights, int panel, const Floats* sums, int rows, float* y) {
  const int first = panel * (weights.gated ? kLanes : 2 * kLanes);
  const int columns = weights.outputs - first;
  Floats bias[2] = {};
  if (weights.bias) memcpy(bias, weights.bias + panel * 2 * kLanes, sizeof bias);
  y += first;
  for (int r = 0; r < rows; ++r, y += weights.outputs) {
    const Floats left = sums[2 * r] + bias[0], right = sums[2 * r + 1] + bias[1];
    store_some(y, weights.gated ? silu(left) * right : left, columns);
    if (!weights.gated && columns > kLanes) store_some(y + kLanes, right, columns - kLanes);
  }
}

// FP8 sums each block of inputs alone, then scales it and adds it to the totals.
ROLLOUT_INLINE void add_scaled(const Panels& weights, int panel, int input, const Floats* sums,
                               int rows, Floats* totals) {
  const float* scales = weights.scales + input / kFp8Block;
  for (int v = 0; v < 2; ++v) {
    const int32_t* first = weights.first_scales + (2 * panel + v) * kLanes;
    Floats scale = splat(scales[first[0]]);
    if (__builtin_expect(first[0] != first[kLanes - 1], 0)) {
      float lanes[kLanes];
      for (int i = 0; i < kLanes; ++i) lanes[i] = scales[first[i]];
      scale = load(lanes);
    }
    scale *= kFp8Unit;
    for (int i = v; i < 2 * rows; i += 2) totals[i] = fma(sums[i], scale, totals[i]);
  }
}

// Not inlined, so that the register allocator sees this loop alone.
template <int Rows, ElementType Type>
__attribute__((noinline)) void multiply_tile(const float* x, int stride, const char* panel,
                                             int depth, Lookahead& lookahead, Floats* sums) {
  Tile<Rows, PanelRow<Type>> tile;
  tile.clear();
  tile.accumulate(x, stride, panel, depth, lookahead);
  tile.for_each([&](Floats sum, int r, int v) { sums[2 * r + v] = sum; });
}

// A few rows are bound by memory, and the hardware prefetcher fetches more when it follows several
// streams. So take a short stretch of each panel in turn; software prefetches only get in its way.
// Sums the inputs [begin, end) into sums[panel][row][vector].
template <int Rows, ElementType Type>
__attribute__((noinline)) void stream_inputs(const Panels& weights, int first, int count,
                                             const float* x, int begin, int end,
                                             Floats (*__restrict sums)[2 * Rows]) {
  using Reader = PanelRow<Type>;
  constexpr int kStretch = Type == ElementType::kFp8 ? 16 : 8;
  memset(sums, 0, count * sizeof *sums);
  NoLookahead none;
  const auto add_stretch = [&](int k, int depth) __attribute__((always_inline)) {
    const char* data = weights.data + first * weights.panel_bytes + int64_t(k) * Reader::kBytes;
    for (int p = 0; p < count; ++p, data += weights.panel_bytes) {
      Tile<Rows, Reader> tile;
      tile.for_each([&](Floats& sum, int r, int v) { sum = sums[p][2 * r + v]; });
      tile.accumulate(x + k, weights.inputs, data, depth, none);
      tile.for_each([&](Floats sum, int r, int v) { sums[p][2 * r + v] = sum; });
    }
  };
  int k = begin;
  for (; k + kStretch <= end; k += kStretch) add_stretch(k, kStretch);
  if (k < end) add_stretch(k, end - k);
}

template <int Rows, ElementType Type>
void stream_panels(const Panels& weights, int first, int count, const float* x, float* y) {
  Floats totals[kStreamedPanels][2 * Rows];
  if constexpr (Type == ElementType::kFp8) {
    memset(totals, 0, sizeof totals);
    for (int k = 0; k < weights.inputs; k += kFp8Block) {
      Floats sums[kStreamedPanels][2 * Rows];
      const int end = min(k + kFp8Block, weights.inputs);
      stream_inputs<Rows, Type>(weights, first, count, x, k, end, sums);
      for (int p = 0; p < count; ++p) add_scaled(weights, first + p, k, sums[p], Rows, totals[p]);
    }
  } else {
    stream_inputs<Rows, Type>(weights, first, count, x, 0, weights.inputs, totals);
  }
  for (int p = 0; p < count; ++p) finish_tile(weights, first + p, totals[p], Rows, y);
}

// Many rows are bound by arithmetic: they pass over one panel while the next one is fetched.
template <ElementType Type>
void multiply_panel(const Panels& weights, int panel, const float* x, int rows, float* y) {
  const char* data = weights.data + panel * weights.panel_bytes;
  constexpr int kLatencyBytes = 3072;  // all the lead that a single pass needs
  const int passes = ceil_div(rows, kMatmulRows), inputs = weights.inputs;
  Lookahead lookahead(data + (passes == 1 ? kLatencyBytes : weights.panel_bytes), passes);
  for_each_tile<kMatmulRows>(rows, [&](auto height, int64_t first) {
    constexpr int kRows = decltype(height)::value;
    Floats totals[2 * kRows];
    if constexpr (Type == ElementType::kFp8) {
      memset(totals, 0, sizeof totals);
      for (int64_t k = 0; k < inputs; k += kFp8Block) {
        Floats sums[2 * kRows];
        multiply_tile<kRows, Type>(x + first * inputs + k, inputs, data + k * 2 * kLanes,
                                   min(kFp8Block, inputs - k), lookahead, sums);
        add_scaled(weights, panel, k, sums, kRows, totals);
      }
    } else {
      multiply_tile<kRows, Type>(x + first * inputs, inputs, data, inputs, lookahead, totals);
    }
    finish_tile(weights, panel, totals, kRows, y + first * weights.outputs);
  });
}

int panels_per_task(int rows) { return rows <= kStreamedRows ? kStreamedPanels : 1; }

void matmul(const Panels& weights, int first, int count, const float* x, int rows, float* y) {
  with_type(weights.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    if (rows > kStreamedRows) return multiply_panel<kType>(weights, first, x, rows, y);
    with_constant<kStreamedRows>(rows, [&](auto height) {
      stream_panels<decltype(height)::value, kType>(weights, first, count, x, y);
    });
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
