#include "cpu/fp8.h"

#include <algorithm>
#include <limits>

#include "cpu/check.h"

namespace rollout {
namespace {

void for_each_band(Device& device, Grid<float> values, const Fp8Matrix& matrix,
                   void (*task)(const Band&)) {
  for (int side : {matrix.height, matrix.width}) {
    require(side == 1 || side == kScaleBlock, "a block's sides are 1 or 128");
  }
  require(values.columns <= std::numeric_limits<int>::max() - kScaleBlock, "the rows are too long");
  require(matrix.codes.rows == values.rows && matrix.codes.columns == values.columns &&
              matrix.scales.rows == ceil_div(values.rows, matrix.height) &&
              matrix.scales.columns == ceil_div(values.columns, matrix.width),
          "the codes and scales do not fit the values");
  device.team().run(0, [&](Team& team) {
    team.for_each(matrix.scales.rows, [&](int64_t band) {
      const int64_t first = band * matrix.height;
      const int rows = std::min<int64_t>(matrix.height, values.rows - first);
      task({values.row(first), matrix.codes.row(first), matrix.scales.row(band), rows,
            int(values.columns), matrix.width == 1});
    });
  });
}

}  // namespace

void quantise(Device& device, Grid<float> values, const Fp8Matrix& result) {
  for_each_band(device, values, result, device.kernels().quantise);
}

void dequantise(Device& device, Grid<float> result, const Fp8Matrix& matrix) {
  for_each_band(device, result, matrix, device.kernels().dequantise);
}

}  // namespace rollout
