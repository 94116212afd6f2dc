// A recorded list of operations, replayed for any number of rows in one parallel region.
//
// The model is Python. Recording its calls once takes the interpreter, and the waking of threads,
// out of every step. The buffers must outlive the program.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/device.h"
#include "cpu/kv_cache.h"
#include "cpu/lora_products.h"
#include "cpu/mixture.h"
#include "cpu/router.h"
#include "cpu/state_cache.h"

namespace rollout {

class Program {
 public:
  explicit Program(Device& device) : device_(device) {}

  void embed(Span<int32_t> tokens, const Matrix& table, float scale, Grid<float> y);
  // For a matrix that converts its inputs, in rows of its operand_size().
  void convert_operand(Grid<float> x, const Matrix& matrix, Grid<float> y);
  void linear(Grid<float> x, const Matrix& matrix, Grid<float> y);
  // The two steps of a gated matrix's `linear`. Adapters add their terms between them.
  void linear_halves(Grid<float> x, const Matrix& matrix, Grid<float> y);
  void gate_halves(Grid<float> halves, const Matrix& matrix, Grid<float> y);
  // For one of a site's matrices. `lora_expand` adds to `y` in place.
  void lora_shrink(Grid<float> x, const LoraPool& pool, int site, int matrix, Grid<float> y);
  void lora_expand(Grid<float> shrunk, const LoraPool& pool, int site, int matrix, Grid<float> y);
  void linear_per_head(Grid<float> x, const std::vector<const Matrix*>& matrices, Grid<float> y);
  void gather_columns(const std::vector<Grid<float>>& sources, Span<int32_t> columns,
                      Grid<float> y);
  void sigmoid_gate(Grid<float> x, Grid<float> gate, Grid<float> y);
  void route(Grid<float> scores, bool normalise, std::optional<SigmoidRouting> sigmoid,
             Grid<int32_t> chosen, Grid<float> weights);
  void mix(Grid<float> x, Grid<int32_t> chosen, Grid<float> weights,
           const Mixture::Experts& gate_up, const Mixture::Experts& down, int32_t first_expert,
           const SumTree& tree, Grid<float> workspace, ExpertAdapters* adapters, Grid<float> y);
  void add_shared_expert(Grid<float> mixed, Grid<float> shared, std::optional<Grid<float>> gate,
                         Grid<float> y);
  void rms_norm(Grid<float> x, Span<float> weight, float eps, Grid<float> y);
  void add_rms_norm(std::optional<Grid<float>> x, Grid<float> residual, Span<float> weight,
                    float eps, Grid<float> y);
  // Given the `residual`, it moves the cache's selected rows to the front of that and of `y`, and
  // the operations that follow take only those rows.
  void attention(Grid<float> qkv, KvCache& cache, int layer, int window,
                 std::optional<Span<float>> query_norm, std::optional<Span<float>> key_norm,
                 float eps, std::optional<Grid<float>> residual, Grid<float> y);
  void gated_delta_rule(Grid<float> qkvz, Grid<float> ba, StateCache& states, int layer,
                        Grid<float> conv, Span<float> a_log, Span<float> dt_bias, Span<float> norm,
                        float eps, Grid<float> y);

  // Returns how many rows the last operation left.
  int64_t run(int64_t rows);

 private:
  void use(Grid<float> buffer, int64_t columns);
  void use(const Matrix& matrix) const;
  void use(const LoraProducts& products);
  void add_product(Grid<float> x, const Matrix& matrix, bool halves, Grid<float> y);

  Device& device_;
  int64_t max_rows_ = std::numeric_limits<int32_t>::max();
  // Checks of what changes between runs. Each returns the scratch that its operation needs.
  std::vector<std::function<size_t(int64_t rows)>> checks_;
  std::vector<std::function<void(Team&, int64_t& rows)>> operations_;
};

}  // namespace rollout
