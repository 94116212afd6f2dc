#include "cpu/matrix.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {
namespace {

const ProductKernels& kernels_for(const KernelTable& table, ElementType type, bool rounds_inputs) {
  if (type == ElementType::kInt8) return table.integers;
  return rounds_inputs ? table.bfloat16s : table.floats;
}

}  // namespace

Matrix::Matrix(Device& device, int outputs, SumTree tree, ElementType type, Epilogue epilogue,
               bool rounds_inputs)
    : device_(device),
      kernels_(kernels_for(device.kernels(), type, rounds_inputs)),
      tree_(std::move(tree)),
      rounds_inputs_(rounds_inputs),
      lanes_(device.kernels().lanes) {
  const int inputs = tree_.terms();
  require(outputs > 0 && inputs > 0, "a matrix needs rows and columns");
  require(!is_gated(epilogue) || nodes() == 1, "a gate needs whole sums");
  require(!rounds_inputs || type == ElementType::kBFloat16, "only bfloat16 rounds its inputs");
  for (const Leaf& leaf : tree_.leaves()) {
    require(!is_quantised(type) || leaf.begin % kScaleBlock == 0, "a leaf starts inside a block");
  }
  require(!kernels_.ask_permission || kernels_.ask_permission(),
          "Linux does not let this process use AMX; set ROLLOUT_ENGINE_ISA=avx512-bf16");
  panel_count_ = ceil_div(outputs, is_gated(epilogue) ? lanes_ : 2 * lanes_);
  panels_.inputs = inputs, panels_.outputs = outputs;
  panels_.type = type, panels_.epilogue = epilogue, panels_.node = tree_.node(0);
  panels_.all_leaves = {tree_.leaves().data(), int(tree_.leaves().size())};
  panels_.padded_inputs = tree_.padded_terms();
  panels_.operand_stride = kernels_.operand_size(panels_);
  panels_.result_stride = int64_t(outputs) * nodes();
  const int step = type == ElementType::kFp8 ? 2 : 1;  // some kernels take two inputs at a time
  int64_t column_bytes =
      round_up(rounds_inputs ? panels_.padded_inputs : inputs, step) * bytes_of(type);
  if (type == ElementType::kInt8) {
    require(inputs % kRotatedRun == 0, "an int8 matrix needs a multiple of 32 inputs");
    column_bytes += ceil_div(inputs, kScaleBlock) * sizeof(float);
  }
  panels_.panel_bytes = column_bytes * 2 * lanes_;
}

Panels Matrix::panels_of_node(int node) const {
  Panels panels = panels_;
  panels.node = tree_.node(node);
  if (node) panels.bias = nullptr;
  return panels;
}

void Matrix::bind(Span<uint8_t> storage) {
  require(storage.size == storage_bytes(), "the storage does not fit the matrix");
  storage_ = storage.data;
  panels_.data = reinterpret_cast<const char*>(storage.data);
}

void Matrix::bind_scales(Grid<float> scales, Span<int32_t> scale_rows) {
  require(
      scale_rows.size == weight_rows() && scales.columns == ceil_div(panels_.inputs, kScaleBlock),
      "the scales do not fit the matrix");
  require(std::is_sorted(scale_rows.begin(), scale_rows.end()) && scale_rows[0] >= 0 &&
              scale_rows[scale_rows.size - 1] < scales.rows,
          "the rows of scales must exist and be in order");
  first_scales_.assign(size_t(panel_count_) * 2 * lanes_, 0);
  for (int row = 0; row < scale_rows.size; ++row) {
    // To the end of its vector, so that spare lanes go on from the last real one.
    const int64_t column = column_of(row);
    std::fill_n(&first_scales_[column], lanes_ - column % lanes_, scale_rows[row] * scales.columns);
  }
  panels_.scales = scales.data;
  panels_.first_scales = first_scales_.data();
}

// Counts columns through all panels.
int64_t Matrix::column_of(int row) const {
  if (!gated()) return row;
  const int half = row / panels_.outputs, output = row % panels_.outputs;
  return int64_t(output / lanes_ * 2 + half) * lanes_ + output % lanes_;
}

void Matrix::check_rows(int first_row, int64_t count) const {
  require(first_row >= 0 && first_row + count <= weight_rows(), "the rows lie outside the matrix");
}

void Matrix::check_source(Grid<uint8_t> rows, ElementType type) const {
  const auto converts = [](ElementType t) {
    return t == ElementType::kFloat32 || t == ElementType::kBFloat16;
  };
  const bool takes_both = converts(panels_.type) || panels_.type == ElementType::kInt8;
  require(takes_both ? converts(type) : type == panels_.type,
          "only float32 and bfloat16 convert, to each other and to int8");
  require(rows.columns == int64_t(panels_.inputs) * bytes_of(type),
          "the rows have the wrong length");
}

void Matrix::write_rows(int first_row, Grid<uint8_t> rows, ElementType type) {
  require(storage_, "the matrix has no storage");
  check_source(rows, type);
  check_rows(first_row, rows.rows);
  // Each of a gated matrix's halves starts at lane 0, and both write to the same panels.
  const int end = first_row + rows.rows;
  const int middle = std::clamp(panels_.outputs, first_row, end);
  device_.team().run(0, [&](Team& team) {
    pack_in_tasks(team, first_row, middle - first_row, rows.row(0), type);
    pack_in_tasks(team, middle, end - middle, rows.row(middle - first_row), type);
  });
}

// A task for each panel, as its two vectors may share their words.
void Matrix::pack_in_tasks(Team& team, int first_row, int count, const uint8_t* source,
                           ElementType type) const {
  const int rows_per_panel = gated() ? lanes_ : 2 * lanes_;
  const int before = first_row % panels_.outputs % rows_per_panel;  // in the first panel
  const int64_t row_bytes = int64_t(panels_.inputs) * bytes_of(type);
  team.for_each(ceil_div(before + count, rows_per_panel), [&](int64_t task) {
    const int end = std::min<int64_t>(count, (task + 1) * rows_per_panel - before);
    const int row = std::max<int64_t>(0, task * rows_per_panel - before);
    pack_rows(first_row + row, end - row, source + row * row_bytes, type, storage_);
  });
}

void Matrix::pack_rows(int first_row, int count, const uint8_t* source, ElementType type,
                       uint8_t* storage) const {
  const int64_t row_bytes = int64_t(panels_.inputs) * bytes_of(type);
  for (int row = 0, rows; row < count; row += rows) {
    const int64_t column = column_of(first_row + row);
    const int lane = column % lanes_;
    rows = std::min(count - row, lanes_ - lane);
    uint8_t* panel = storage + column / (2 * lanes_) * panels_.panel_bytes;
    kernels_.pack(panels_,
                  {source + row * row_bytes, type, rows, panel, int(column / lanes_ % 2), lane});
  }
}

void Matrix::write_bias(int first_row, Span<float> bias) {
  check_rows(first_row, bias.size);
  bias_.resize(size_t(panel_count_) * 2 * lanes_);
  panels_.bias = bias_.data();
  for (int row = 0; row < bias.size; ++row) bias_[column_of(first_row + row)] = bias[row];
}

}  // namespace rollout
