// What LoRA adapters add to a mixture of experts, whose pairs of a row and an expert it follows.
#pragma once

#include <vector>

#include "cpu/lora_products.h"
#include "cpu/matrix.h"

namespace rollout {

class ExpertAdapters {
 public:
  // `x` has the mixture's inputs before any rounding. `workspace` has a row for each of them.
  ExpertAdapters(const LoraPool& pool, int gate_up_site, int down_site, Grid<float> x,
                 Grid<float> workspace);

  const Device& device() const { return down_.pool().device(); }
  // Returns the most rows that its buffers hold.
  int64_t check_fit(const Matrix& gate_up, int experts, int64_t choices) const;
  void check_ranks() const;

  // `starts` and `places` are the mixture's, for `rows` rows of `choices` pairs.
  void plan(int64_t rows, int64_t choices, const std::vector<int64_t>& starts,
            const std::vector<int32_t>& places);
  // Where the first products must leave their sums, as Epilogue::kHalves does.
  float* halves() const { return workspace_.data; }
  // Adds the adapters' terms to those sums, and then applies the epilogue.
  void finish_gate_up(Team& team, Epilogue epilogue, float* inner) const;
  void finish_down(Team& team, float* inner, float* results) const;

 private:
  float* shrunk() const { return halves() + gate_up_rows_.inputs.size() * gate_up_.outputs(); }

  LoraProducts gate_up_, down_;
  Grid<float> x_, workspace_;
  LoraRows gate_up_rows_, down_rows_;
  std::vector<int64_t> ends_;   // of each expert's pairs so far
  std::vector<int32_t> slots_;  // of each pair
};

}  // namespace rollout
