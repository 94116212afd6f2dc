#include "cpu/matrix.h"

#include <algorithm>
#include <cstring>

#include "cpu/check.h"

namespace rollout {
namespace {

template <int Bytes>
void scatter(const uint8_t* source, int count, uint8_t* target, int64_t stride) {
  for (int i = 0; i < count; ++i) std::memcpy(target + i * stride, source + i * Bytes, Bytes);
}

}  // namespace

Matrix::Matrix(Device& device, int outputs, int inputs, WeightType type, bool gated)
    : device_(device), lanes_(device.kernels().lanes) {
  require(outputs > 0 && inputs > 0, "a matrix needs rows and columns");
  panel_count_ = ceil_div(outputs, gated ? lanes_ : 2 * lanes_);
  panels_ = {nullptr, nullptr, 0, inputs, outputs, type, gated};
  panels_.panel_bytes = int64_t(inputs) * 2 * lanes_ * element_bytes();
}

void Matrix::bind(Span<uint8_t> storage) {
  require(storage.size == storage_bytes(), "the storage does not fit the matrix");
  storage_ = storage.data;
  panels_.data = reinterpret_cast<const char*>(storage.data);
}

// Counts columns through all panels.
int64_t Matrix::column_of(int row) const {
  if (!panels_.gated) return row;
  const int half = row / panels_.outputs, output = row % panels_.outputs;
  return int64_t(output / lanes_ * 2 + half) * lanes_ + output % lanes_;
}

void Matrix::check_rows(int first_row, int64_t count) const {
  require(first_row >= 0 && first_row + count <= int64_t(panels_.outputs) * (panels_.gated ? 2 : 1),
          "the rows lie outside the matrix");
}

void Matrix::write_rows(int first_row, Grid<uint8_t> rows) {
  const int bytes = element_bytes(), width = 2 * lanes_;
  require(storage_, "the matrix has no storage");
  require(rows.columns == int64_t(panels_.inputs) * bytes, "the rows have the wrong length");
  check_rows(first_row, rows.rows);
  device_.run(0, [&](Worker& worker) {
    worker.for_each(ceil_div(rows.rows, width), [&](int64_t block) {
      for (int row = block * width; row < std::min(rows.rows, (block + 1) * width); ++row) {
        const int64_t column = column_of(first_row + row);
        int place = column % width;
        if (panels_.type == WeightType::kBFloat16) place = place % lanes_ * 2 + place / lanes_;
        uint8_t* target = storage_ + column / width * panels_.panel_bytes + place * bytes;
        (bytes == 4 ? scatter<4> : scatter<2>)(rows.row(row), panels_.inputs, target,
                                               width * bytes);
      }
    });
  });
}

void Matrix::write_bias(int first_row, Span<float> bias) {
  check_rows(first_row, bias.size);
  bias_.resize(size_t(panel_count_) * 2 * lanes_);
  panels_.bias = bias_.data();
  for (int row = 0; row < bias.size; ++row) bias_[column_of(first_row + row)] = bias[row];
}

}  // namespace rollout
