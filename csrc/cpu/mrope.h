// M-RoPE gives a row a position on each of three axes, and each frequency takes one of them.
#pragma once

#include <vector>

#include "cpu/buffer.h"

namespace rollout {

// For each row of `positions`, the row that it would have in `rotary`. That may have several tables
// side by side, and `axes` has the axis of each frequency.
std::vector<float> mrope_angles(Grid<float> rotary, int rotary_dim, Grid<int32_t> positions,
                                const std::vector<int>& axes);

}  // namespace rollout
