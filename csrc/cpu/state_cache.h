// The states of recurrent layers, and the plan of which rows use which slot in the current step.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/device.h"

namespace rollout {

class StateCache {
 public:
  // `storage` has a row for each slot.
  StateCache(Device& device, Grid<float> storage, int layers, int key_heads, int value_heads,
             int key_dim, int value_dim, int conv_size);

  // Checks every index, once for all layers. Each row of `runs` is (first row, rows, source).
  void plan(Span<int32_t> positions, Span<int32_t> slots, Grid<int32_t> runs);
  // Each row of `copies` is (source slot, target slot). They take effect in their order.
  void copy_states(Grid<int32_t> copies);

  DeltaLayer layer(int index, Grid<float> conv, Span<float> a_log, Span<float> dt_bias,
                   Span<float> norm, float eps) const;
  const Device& device() const { return device_; }
  int64_t planned_rows() const { return positions_.size(); }
  size_t scratch_bytes() const { return device_.kernels().delta_scratch_bytes(shape_); }

  void run(Team& team, const DeltaLayer& layer, const float* qkvz, const float* ba, float* y) const;

 private:
  struct Run {
    int32_t first_row, rows, source;
  };

  void check_slot(int32_t slot) const;

  Device& device_;
  Grid<float> storage_;
  int layers_;
  DeltaShape shape_;
  std::vector<int32_t> positions_, slots_;
  std::vector<Run> runs_;
};

}  // namespace rollout
