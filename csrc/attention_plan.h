// Cuts a step's segments into tiles for the Triton attention kernel, once for all layers.
// rollout_engine/kernels/cuda/attention_plan.py documents the records and the rules.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "segment.h"

namespace rollout {

struct AttentionTile {
  int32_t first_row, rows, origin, first_key, end_key, own_start, earliest, latest;
  int32_t prefix_pages, own_pages, shifts, partials, whole;
};

struct AttentionRow {
  int32_t position, slot, first_partial, end_partial, whole, shifted;
};

struct TileSizes {
  int narrow_rows, wide_rows;
  int wide_from;  // negative if there are no wide tiles
  int at_once;
};

// Segments as uncut tiles. Each of `own` is joined to the shared prefix that it continues.
struct Spans {
  std::vector<AttentionTile> own, prefixes;
  std::vector<int32_t> prefix_of;  // for each of `own`, an index into `prefixes`, or -1
};

struct AttentionStep {
  Span<int32_t> positions, slots;
  Span<Segment> segments;
  Span<int32_t> shifts;
};

Spans join_prefixes(Span<Segment> segments, int rows);

// Fills `table`, which may have more rows than the step, and returns the kernel's work list.
std::vector<int32_t> plan_attention(const AttentionStep& step, const TileSizes& sizes, int capacity,
                                    Span<AttentionRow> table);

}  // namespace rollout
