// One matrix product, cut into tasks that threads may take in any order.
#pragma once

#include <algorithm>

#include "cpu/matrix.h"

namespace rollout {

class Product {
 public:
  // `x` has rows of the matrix's operand_size(), and `y` of its result_size(). With `halves`, a
  // gated matrix skips its epilogue, so the rows of `y` are twice as long.
  Product(const Matrix& matrix, const float* x, int64_t rows, float* y, bool halves = false)
      : matrix_(&matrix),
        x_(x),
        y_(y),
        halves_(halves),
        rows_(rows),
        blocks_(row_blocks(matrix, rows)) {
    const int64_t panels = matrix.panel_count();
    const int64_t fewest = ceil_div(panels, matrix.kernels().panels_per_task(rows));
    runs_ = std::min(panels, round_up(fewest, matrix.device().threads()));
  }

  // Rows go in blocks whose inputs stay in L2 while the panels stream past.
  static int64_t row_blocks(const Matrix& matrix, int64_t rows) {
    constexpr int64_t kBlockBytes = 256 << 10, kMinRows = 64;
    const int64_t row_bytes = matrix.operand_size() * sizeof(float);
    return ceil_div(rows, std::max(kMinRows, kBlockBytes / row_bytes));
  }

  int64_t tasks() const { return blocks_ * runs_; }

  void run(int64_t task) const {
    const auto [row, height] = even_part(rows_, blocks_, task / runs_);
    const int first = task % runs_;
    const PanelSet set{first, int(ceil_div(matrix_->panel_count() - first, runs_)), int(runs_)};
    for (int node = 0; node < matrix_->nodes(); ++node) {
      Panels panels = matrix_->panels_of_node(node);
      if (halves_) panels.epilogue = Epilogue::kHalves, panels.result_stride *= 2;
      matrix_->kernels().matmul(panels, set, x_ + row * matrix_->operand_size(), height,
                                y_ + row * panels.result_stride + node * panels.outputs);
    }
  }

 private:
  const Matrix* matrix_;
  const float* x_;
  float* y_;
  bool halves_;
  int64_t rows_, blocks_, runs_;
};

}  // namespace rollout
