#include "cpu/training.h"

#include <algorithm>
#include <cstring>

#include "cpu/check.h"
#include "cpu/product.h"

namespace rollout {
namespace {

constexpr int64_t kTasksPerThread = 2;

// Packs the panels [panels.first, panels.first + panels.count), and returns them as a matrix.
Panels pack_panels(const Matrix& matrix, const std::vector<WeightRows>& parts, Part panels,
                   char* scratch) {
  Panels packed = matrix.panels();
  const int64_t width = 2 * matrix.device().kernels().lanes;
  const int64_t first = panels.first * width, end = first + panels.count * width;
  std::memset(scratch, 0, panels.count * packed.panel_bytes);
  int64_t start = 0;
  for (const auto& [rows, type] : parts) {
    const int64_t low = std::max(first, start), high = std::min(end, start + rows.rows);
    if (low < high) {
      matrix.pack_rows(low - first, high - low, rows.row(low - start), type,
                       reinterpret_cast<uint8_t*>(scratch));
    }
    start += rows.rows;
  }
  packed.data = scratch;
  packed.outputs -= first;
  if (packed.bias) packed.bias += first;
  if (packed.first_scales) packed.first_scales += first;
  return packed;
}

}  // namespace

void multiply_borrowed(const Matrix& matrix, const std::vector<WeightRows>& parts, Grid<float> x,
                       Grid<float> y) {
  constexpr int64_t kScratchBytes = 1 << 20;
  const Panels& layout = matrix.panels();
  require(!matrix.gated() && matrix.nodes() == 1, "a borrowed matrix must be whole and ungated");
  require(layout.type != ElementType::kFp8 || layout.scales, "the matrix has no scales");
  require(x.columns == matrix.operand_size() && y.has_shape(x.rows, matrix.result_size()),
          "a buffer does not fit the matrix");
  int64_t weight_rows = 0;
  for (const auto& [rows, type] : parts) matrix.check_source(rows, type), weight_rows += rows.rows;
  require(weight_rows == layout.outputs, "the parts do not have the matrix's rows");

  // Rows are shared out only if the panels are too few, since each share packs them again.
  const int64_t threads = matrix.device().threads(), least_tasks = kTasksPerThread * threads;
  const int64_t fewest = std::max(ceil_div(matrix.storage_bytes(), kScratchBytes), least_tasks);
  const int64_t groups = std::min<int64_t>(matrix.panel_count(), round_up(fewest, threads));
  const int64_t shares = std::min(x.rows, ceil_div(least_tasks, groups));
  const auto multiply = [&](int64_t task, char* scratch) {
    const Part panels = even_part(matrix.panel_count(), groups, task % groups);
    const Part share = even_part(x.rows, shares, task / groups);
    const Panels packed = pack_panels(matrix, parts, panels, scratch);
    const int64_t blocks = Product::row_blocks(matrix, share.count);
    for (int64_t block = 0; block < blocks; ++block) {
      const auto [first, height] = even_part(share.count, blocks, block);
      const int64_t row = share.first + first, most = matrix.kernels().panels_per_task(height);
      for (int64_t panel = 0; panel < panels.count; panel += most) {
        const PanelSet set{int(panel), int(std::min(most, panels.count - panel)), 1};
        matrix.kernels().matmul(packed, set, x.row(row), height,
                                y.row(row) + layout.outputs - packed.outputs);
      }
    }
  };
  matrix.device().team().run(
      ceil_div(matrix.panel_count(), groups) * layout.panel_bytes,
      [&](Team& team) { team.for_each_with_scratch(groups * shares, multiply); });
}

void swiglu(Device& device, Epilogue epilogue, Grid<float> halves, Grid<float> y) {
  require(is_gated(epilogue), "the epilogue has no gate");
  require(halves.has_shape(y.rows, 2 * y.columns), "the halves do not fit the result");
  device.team().run(0, [&](Team& team) {
    for_each_row(team, y.rows, [&](int64_t row) {
      device.kernels().swiglu(epilogue, halves.row(row), y.columns, y.row(row));
    });
  });
}

void swiglu_backward(Device& device, Epilogue epilogue, Grid<float> halves, Grid<float> dy,
                     Grid<float> dhalves) {
  require(is_gated(epilogue), "the epilogue has no gate");
  require(halves.has_shape(dy.rows, 2 * dy.columns) && dhalves.has_shape(dy.rows, halves.columns),
          "the halves do not fit the result");
  device.team().run(0, [&](Team& team) {
    for_each_row(team, dy.rows, [&](int64_t row) {
      device.kernels().swiglu_backward(epilogue, halves.row(row), dy.row(row), dy.columns,
                                       dhalves.row(row));
    });
  });
}

// Each task sums its own rows' share of the weight's gradient, and the shares are added in order.
void rms_norm_backward(Device& device, float eps, Grid<float> x, Span<float> weight, Grid<float> dy,
                       Grid<float> dx, Span<float> dweight) {
  const int64_t rows = x.rows, size = weight.size, tasks = kTasksPerThread * device.threads();
  require(x.columns == size && dy.has_shape(rows, size) && dx.has_shape(rows, size) &&
              dweight.size == size,
          "a buffer does not fit the norm");
  std::vector<float> shares(tasks * size);
  device.team().run(0, [&](Team& team) {
    team.for_each(tasks, [&](int64_t task) {
      const auto [first, count] = even_part(rows, tasks, task);
      for (int64_t row = first; row < first + count; ++row) {
        device.kernels().rms_norm_backward(x.row(row), weight.data, dy.row(row), size, eps,
                                           dx.row(row), &shares[task * size]);
      }
    });
  });
  std::fill(dweight.begin(), dweight.end(), 0.f);
  for (int64_t task = 0; task < tasks; ++task) {
    for (int64_t i = 0; i < size; ++i) dweight[i] += shares[task * size + i];
  }
}

}  // namespace rollout
