#include "cpu/column_gather.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {

ColumnGather::ColumnGather(const std::vector<Grid<float>>& sources, Span<int32_t> columns) {
  auto last_source = sources.end();
  for (int64_t column : columns) {
    auto source = sources.begin();
    for (; source != sources.end() && column >= source->columns; ++source)
      column -= source->columns;
    require(column >= 0 && source != sources.end(), "a column lies outside the sources");
    if (source == last_source) {
      Run& run = runs_.back();
      if (run.count == 1) run.step = column - run.first;
      if (column == run.first + run.count * run.step) {
        ++run.count;
        continue;
      }
    }
    runs_.push_back({*source, column, 1, 1});
    last_source = source;
  }
}

void ColumnGather::copy_row(int64_t row, float* y) const {
  for (const Run& run : runs_) {
    const float* const x = run.source.row(row) + run.first;
    if (run.step == 1) {
      std::copy_n(x, run.count, y);
    } else {
      for (int64_t i = 0; i < run.count; ++i) y[i] = x[i * run.step];
    }
    y += run.count;
  }
}

}  // namespace rollout
