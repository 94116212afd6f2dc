#include "cpu/mrope.h"

#include "cpu/check.h"

namespace rollout {

std::vector<float> mrope_angles(Grid<float> rotary, int rotary_dim, Grid<int32_t> positions,
                                const std::vector<int>& axes) {
  require(int(axes.size()) == rotary_dim / 2, "each rotary frequency needs one axis");
  for (int axis : axes) require(axis >= 0 && axis < positions.columns, "an axis does not exist");
  for (int32_t position : Span<int32_t>{positions.data, positions.rows * positions.columns}) {
    require(position >= 0 && position < rotary.rows, "an M-RoPE position lies outside the context");
  }
  std::vector<float> angles(positions.rows * rotary.columns);
  float* next = angles.data();
  for (int64_t row = 0; row < positions.rows; ++row) {
    for (int64_t column = 0; column < rotary.columns;) {
      for (int axis : axes) *next++ = rotary.row(positions.row(row)[axis])[column++];
    }
  }
  return angles;
}

}  // namespace rollout
