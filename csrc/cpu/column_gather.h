// Copies chosen columns of several buffers that are taken to lie side by side.
#pragma once

#include <vector>

#include "cpu/buffer.h"

namespace rollout {

class ColumnGather {
 public:
  // It reads `columns` only here, to find the runs among them.
  ColumnGather(const std::vector<Grid<float>>& sources, Span<int32_t> columns);

  void copy_row(int64_t row, float* y) const;

 private:
  // Evenly spaced columns of one source. Interleaved rope has a step of 2.
  struct Run {
    Grid<float> source;
    int64_t first, step, count;
  };

  std::vector<Run> runs_;
};

}  // namespace rollout
