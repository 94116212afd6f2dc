// A weight matrix, packed into the panels that the matmul reads (see Panels).
#pragma once

#include <utility>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/device.h"
#include "cpu/sum_tree.h"

namespace rollout {

// The raw bytes of rows of weights, and their type.
using WeightRows = std::pair<Grid<uint8_t>, ElementType>;

class Matrix {
 public:
  // A gated matrix has 2 * outputs rows: the gate's, then the up projection's. `tree` is over the
  // inputs. With `rounds_inputs`, a bfloat16 matrix multiplies inputs of its own type.
  Matrix(Device& device, int outputs, SumTree tree, ElementType type, Epilogue epilogue,
         bool rounds_inputs);

  int64_t storage_bytes() const { return panel_count_ * panels_.panel_bytes; }
  bool gated() const { return is_gated(panels_.epilogue); }
  bool quantised() const { return is_quantised(panels_.type); }
  bool converts_inputs() const { return quantised() || rounds_inputs_; }
  int64_t operand_size() const { return panels_.operand_stride; }
  void convert_operand(const float* x, float* y) const { kernels_.convert_operand(panels_, x, y); }
  // `storage` must be zeroed: the last panel's spare columns are multiplied too.
  void bind(Span<uint8_t> storage);

  // FP8 needs these too: its scales, and for each row of weights, the row of scales that it has.
  void bind_scales(Grid<float> scales, Span<int32_t> scale_rows);

  // `rows` holds the raw bytes of rows of `type`. float32 and bfloat16 convert to each other
  // and to int8.
  void write_rows(int first_row, Grid<uint8_t> rows, ElementType type);
  void write_bias(int first_row, Span<float> bias);

  void check_source(Grid<uint8_t> rows, ElementType type) const;
  // On this thread, into zeroed panels at `storage`. The rows must not straddle a gate's halves.
  void pack_rows(int first_row, int count, const uint8_t* source, ElementType type,
                 uint8_t* storage) const;

  Device& device() const { return device_; }
  const ProductKernels& kernels() const { return kernels_; }
  const Panels& panels() const { return panels_; }
  // A row's results are those of each of the tree's nodes, side by side.
  int nodes() const { return tree_.nodes(); }
  int64_t result_size() const { return panels_.result_stride; }
  Panels panels_of_node(int node) const;
  int panel_count() const { return panel_count_; }

 private:
  int64_t weight_rows() const { return int64_t(panels_.outputs) * (gated() ? 2 : 1); }
  int64_t column_of(int row) const;
  void check_rows(int first_row, int64_t count) const;
  void pack_in_tasks(Team& team, int first_row, int count, const uint8_t* source,
                     ElementType type) const;

  Device& device_;
  const ProductKernels& kernels_;
  const SumTree tree_;
  const bool rounds_inputs_;
  const int lanes_;
  int panel_count_;
  Panels panels_{};
  uint8_t* storage_ = nullptr;
  std::vector<float> bias_;
  std::vector<int32_t> first_scales_;
};

}  // namespace rollout
