// What the attention planners of both back ends read.
#pragma once

#include <cstdint>

namespace rollout {

// Mirrors SEGMENT in rollout_engine/cache/layout.py, which documents the fields.
struct Segment {
  int32_t first_page, first_position, length, first_row, rows, first_shift;
};

}  // namespace rollout
