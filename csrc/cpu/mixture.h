// A mixture of experts. A pair is a row and one of its experts.
//
// Pairs are sorted by expert, so each expert's weights are read once. A row's results are then
// added in a tree over the experts' numbers, and within a leaf in the order of the row's choices.
#pragma once

#include <vector>

#include "cpu/expert_adapters.h"
#include "cpu/product.h"

namespace rollout {

class Mixture {
 public:
  using Experts = std::vector<const Matrix*>;

  // The matrices are those of the experts from `first_expert` on. Other experts add nothing.
  Mixture(Experts gate_up, Experts down, int32_t first_expert, SumTree tree, Grid<int32_t> chosen,
          Grid<float> weights, float* workspace, ExpertAdapters* adapters);

  // The floats of workspace that a pair needs.
  static int64_t pair_size(const Matrix& gate_up, const Matrix& down);

  size_t scratch_bytes() const;

  // `x` has rows of the experts' operand_size(). `y` gets the tree's nodes side by side.
  void run(Team& team, Grid<float> x, int64_t rows, Grid<float> y);

 private:
  // The products of all the experts that have rows, as one list of tasks.
  class Products {
   public:
    explicit Products(Experts experts);
    const Matrix& first() const { return *experts_[0]; }
    void plan(const std::vector<int64_t>& starts, const float* x, float* y, bool halves);
    void run(Team& team) const;

   private:
    Experts experts_;
    std::vector<Product> products_;
    std::vector<int64_t> first_tasks_;  // of each product, and then the total
  };

  void sort(int64_t pairs);
  void add_results(int64_t row, Node node, const float* results, float* stack) const;

  Products gate_up_, down_;
  int32_t first_expert_;
  SumTree tree_;
  Grid<int32_t> chosen_;
  Grid<float> weights_;
  float* workspace_;
  ExpertAdapters* adapters_;     // or null
  std::vector<int64_t> starts_;  // of each expert's pairs, and then of the other experts'
  std::vector<int32_t> places_;  // of each pair among the sorted
};

}  // namespace rollout
