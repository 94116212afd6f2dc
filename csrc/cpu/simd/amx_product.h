// Products in bfloat16 on AMX, for up to 32 rows and one panel at a time.
//
// AMX rounds its sums differently from the vector instructions. So even a single row goes through
// the tiles, or its bits would depend on the size of its batch.
#pragma once

#include "cpu/simd/bfloat16_row.h"
#include "cpu/simd/panels.h"

#if defined(ROLLOUT_INTRINSIC)
#include "cpu/simd/amx_instructions.h"
#else
#include "cpu/simd/amx_emulation.h"
#endif

namespace rollout {
namespace {

// The upper and the lower 16 rows each have a register for their inputs, and one for their sums
// with each of the panel's two vectors.
enum AmxRegister {
  kUpperLeft,
  kUpperRight,
  kLowerLeft,
  kLowerRight,
  kUpper,
  kLower,
  kLeft,
  kRight
};

constexpr int kAmxRows = 2 * amx::kTileRows;
constexpr int kRunBytes = amx::kTileRows * Bfloat16Row::kBytes;  // of a panel
static_assert(kBfloat16Run == amx::kTileRows * Bfloat16Row::kInputs);

void configure_for(int rows) {
  amx::Config config;
  const auto use = [&](AmxRegister tile, int height) {
    config.rows[tile] = height, config.row_bytes[tile] = height ? amx::kRowBytes : 0;
  };
  const int upper = min(rows, amx::kTileRows), lower = rows - upper;
  use(kUpper, upper), use(kUpperLeft, upper), use(kUpperRight, upper);
  use(kLower, lower), use(kLowerLeft, lower), use(kLowerRight, lower);
  use(kLeft, amx::kTileRows), use(kRight, amx::kTileRows);
  amx::configure(config);
}

// `stride` counts floats, and `sums` is [row][2].
template <bool HasLower>
void sum_runs(const float* x, int64_t stride, const char* run, int runs, Lookahead& lookahead,
              Floats* sums) {
  constexpr int kSumsStride = 2 * sizeof(Floats);
  amx::clear<kUpperLeft>(), amx::clear<kUpperRight>();
  if (HasLower) amx::clear<kLowerLeft>(), amx::clear<kLowerRight>();
  Lookahead ahead = lookahead;
  for (; runs > 0; --runs, run += kRunBytes, x += kBfloat16Run / 2) {
    amx::load<kUpper>(x, stride * sizeof(float));
    amx::load<kLeft>(run, Bfloat16Row::kBytes);
    amx::add_products<kUpperLeft, kUpper, kLeft>();
    amx::load<kRight>(run + amx::kRowBytes, Bfloat16Row::kBytes);
    amx::add_products<kUpperRight, kUpper, kRight>();
    if (HasLower) {
      amx::load<kLower>(x + amx::kTileRows * stride, stride * sizeof(float));
      amx::add_products<kLowerLeft, kLower, kLeft>();
      amx::add_products<kLowerRight, kLower, kRight>();
    }
    ahead.advance_over(kRunBytes);
  }
  lookahead = ahead;
  amx::store<kUpperLeft>(sums, kSumsStride), amx::store<kUpperRight>(sums + 1, kSumsStride);
  if (HasLower) {
    Floats* lower = sums + 2 * amx::kTileRows;
    amx::store<kLowerLeft>(lower, kSumsStride), amx::store<kLowerRight>(lower + 1, kSumsStride);
  }
}

int amx_panels_per_task(int) { return 1; }

void matmul_amx(const Panels& weights, PanelSet panel, const float* x, int rows, float* y) {
  constexpr int kLatencyBytes = 4 * kRunBytes;  // all the lead that a single pass needs
  const char* data = start_of(weights, panel.first);
  const int passes = ceil_div(rows, kAmxRows);
  const int64_t stride = weights.operand_stride;
  Lookahead lookahead(data + (passes == 1 ? kLatencyBytes : weights.panel_bytes), passes);
  for (int first = 0; first < rows; first += kAmxRows) {
    const int height = min(kAmxRows, rows - first);
    if (first == 0 || height < kAmxRows) configure_for(height);
    const auto sum_leaf = [&](Leaf leaf, Floats* sums) {
      (height > amx::kTileRows
           ? sum_runs<true>
           : sum_runs<false>)(x + first * stride + leaf.padded_begin / 2, stride,
                              data + int64_t(leaf.padded_begin / kBfloat16Run) * kRunBytes,
                              ceil_div(leaf.end - leaf.begin, kBfloat16Run), lookahead, sums);
    };
    TreeSums<1, kAmxRows>(weights, panel, height, sum_leaf)
        .finish(y + first * weights.result_stride);
  }
  amx::release();  // the thread is torch's too, and a switch of context would save 8 kB of tiles
}

}  // namespace
}  // namespace rollout
