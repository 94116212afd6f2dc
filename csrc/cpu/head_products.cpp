#include "cpu/head_products.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {

HeadProducts::HeadProducts(std::vector<const Matrix*> matrices) : matrices_(std::move(matrices)) {
  require(!matrices_.empty(), "each head needs a matrix");
  for (const Matrix* matrix : matrices_) {
    require(matrix, "each head needs a matrix");
    require(!matrix->gated() && !matrix->quantised() && matrix->nodes() == 1,
            "a head's matrix must be whole, and neither gated nor quantised");
    require(matrix->panels().inputs == first().panels().inputs &&
                matrix->operand_size() == first().operand_size() &&
                matrix->result_size() == first().result_size(),
            "the heads' matrices do not fit each other");
  }
}

// A matrix is small, so its panels are shared out only if the heads are too few for the threads.
void HeadProducts::run(Team& team, Grid<float> x, int64_t rows, Grid<float> y) const {
  const int64_t heads = matrices_.size(), blocks = ceil_div(rows, kBlockRows);
  const int64_t panels = first().panel_count();
  const int64_t parts = std::min(panels, ceil_div(team.threads(), heads * blocks));
  team.for_each_with_scratch(heads * blocks * parts, [&](int64_t task, char* scratch) {
    multiply(task / parts / blocks, even_part(rows, blocks, task / parts % blocks),
             even_part(panels, parts, task % parts), x, y, reinterpret_cast<float*>(scratch));
  });
}

void HeadProducts::multiply(int64_t head, Part rows, Part panels, Grid<float> x, Grid<float> y,
                            float* operand) const {
  const Matrix& matrix = *matrices_[head];
  Panels weights = matrix.panels();
  weights.result_stride = y.columns;
  // In `x`, a head's rows lie so far apart that they would evict each other from the caches.
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* const source = x.row(rows.first + row) + head * weights.inputs;
    float* const target = operand + row * matrix.operand_size();
    if (matrix.converts_inputs()) {
      matrix.convert_operand(source, target);
    } else {
      std::copy_n(source, weights.inputs, target);
    }
  }
  const int sets = ceil_div(panels.count, matrix.kernels().panels_per_task(rows.count));
  for (int set = 0; set < sets; ++set) {
    const PanelSet each{int(panels.first + set), int(ceil_div(panels.count - set, sets)), sets};
    matrix.kernels().matmul(weights, each, operand, rows.count,
                            y.row(rows.first) + head * weights.outputs);
  }
}

}  // namespace rollout
