// The products and row-wise operations of a trainer's pass.
#pragma once

#include <vector>

#include "cpu/matrix.h"

namespace rollout {

// The product of an ungated matrix that has no storage. Its rows are `parts`, in order, which each
// task packs a few panels of into its own scratch. The bits are those of Program::linear.
void multiply_borrowed(const Matrix& matrix, const std::vector<WeightRows>& parts, Grid<float> x,
                       Grid<float> y);

// A row of `halves` has the gate's sums, and then the up projection's.
void swiglu(Device& device, Epilogue epilogue, Grid<float> halves, Grid<float> y);
void swiglu_backward(Device& device, Epilogue epilogue, Grid<float> halves, Grid<float> dy,
                     Grid<float> dhalves);

void rms_norm_backward(Device& device, float eps, Grid<float> x, Span<float> weight, Grid<float> dy,
                       Grid<float> dx, Span<float> dweight);

}  // namespace rollout
