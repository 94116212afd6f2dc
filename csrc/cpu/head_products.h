// A product for each head of a row, each with its own matrix, as one list of tasks.
#pragma once

#include <vector>

#include "cpu/matrix.h"

namespace rollout {

class HeadProducts {
 public:
  explicit HeadProducts(std::vector<const Matrix*> matrices);

  // Of all the heads of a row.
  int64_t inputs() const { return matrices_.size() * first().panels().inputs; }
  int64_t outputs() const { return matrices_.size() * first().result_size(); }
  size_t scratch_bytes() const { return kBlockRows * first().operand_size() * sizeof(float); }

  // `x` has plain floats, even for matrices that convert their inputs.
  void run(Team& team, Grid<float> x, int64_t rows, Grid<float> y) const;

 private:
  static constexpr int64_t kBlockRows = 96;

  const Matrix& first() const { return *matrices_[0]; }
  void multiply(int64_t head, Part rows, Part panels, Grid<float> x, Grid<float> y,
                float* operand) const;

  std::vector<const Matrix*> matrices_;
};

}  // namespace rollout
