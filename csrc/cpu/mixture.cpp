#include "cpu/mixture.h"

#include <numeric>

namespace rollout {
namespace {

// A pair's result takes the place of its input, which may be larger or smaller.
int64_t input_or_result_size(const Matrix& gate_up) {
  return std::max<int64_t>(gate_up.operand_size(), gate_up.panels().inputs);
}

}  // namespace

Mixture::Products::Products(Experts experts) : experts_(std::move(experts)) {
  products_.reserve(experts_.size());
  first_tasks_.reserve(experts_.size() + 1);
}

void Mixture::Products::plan(const std::vector<int64_t>& starts, const float* x, float* y,
                             bool halves) {
  products_.clear();
  first_tasks_.assign(1, 0);
  for (size_t expert = 0; expert < experts_.size(); ++expert) {
    const Matrix& matrix = *experts_[expert];
    const int64_t start = starts[expert], rows = starts[expert + 1] - start;
    if (rows == 0) continue;
    products_.emplace_back(matrix, x + start * matrix.operand_size(), rows,
                           y + start * matrix.panels().outputs * (halves ? 2 : 1), halves);
    first_tasks_.push_back(first_tasks_.back() + products_.back().tasks());
  }
}

void Mixture::Products::run(Team& team) const {
  team.for_each(first_tasks_.back(), [&](int64_t task) {
    const auto first = std::upper_bound(first_tasks_.begin(), first_tasks_.end(), task) - 1;
    products_[first - first_tasks_.begin()].run(task - *first);
  });
}

Mixture::Mixture(Experts gate_up, Experts down, int32_t first_expert, SumTree tree,
                 Grid<int32_t> chosen, Grid<float> weights, float* workspace,
                 ExpertAdapters* adapters)
    : gate_up_(gate_up),
      down_(down),
      first_expert_(first_expert),
      tree_(std::move(tree)),
      chosen_(chosen),
      weights_(weights),
      workspace_(workspace),
      adapters_(adapters),
      starts_(down.size() + 1),
      places_(chosen.rows * chosen.columns) {}

int64_t Mixture::pair_size(const Matrix& gate_up, const Matrix& down) {
  return input_or_result_size(gate_up) + gate_up.panels().outputs +
         (down.converts_inputs() ? down.operand_size() : 0);
}

void Mixture::sort(int64_t pairs) {
  // The pairs of the experts that are not here come last.
  const uint32_t others = starts_.size() - 1, first = first_expert_;
  const auto expert_of = [&](int64_t pair) { return std::min(chosen_.data[pair] - first, others); };
  std::fill(starts_.begin(), starts_.end(), 0);
  for (int64_t pair = 0; pair < pairs; ++pair) ++starts_[expert_of(pair)];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int64_t pair = pairs - 1; pair >= 0; --pair) places_[pair] = --starts_[expert_of(pair)];
}

void Mixture::run(Team& team, Grid<float> x, int64_t rows, Grid<float> y) {
  const Matrix& down = down_.first();
  const int64_t count = chosen_.columns, pairs = rows * count, features = down.panels().inputs;
  float* const sorted = workspace_;  // the inputs, and later the results
  float* const inner = sorted + pairs * input_or_result_size(gate_up_.first());
  float* const operand = down.converts_inputs() ? inner + pairs * features : inner;

  sort(pairs);
  if (adapters_) adapters_->plan(rows, count, starts_, places_);
  gate_up_.plan(starts_, sorted, adapters_ ? adapters_->halves() : inner, adapters_ != nullptr);
  down_.plan(starts_, operand, sorted, false);
  team.for_each(pairs, [&](int64_t pair) {
    if (places_[pair] >= starts_.back()) return;
    std::copy_n(x.row(pair / count), x.columns, sorted + places_[pair] * x.columns);
  });
  gate_up_.run(team);
  if (adapters_) adapters_->finish_gate_up(team, gate_up_.first().panels().epilogue, inner);
  if (down.converts_inputs()) {
    team.for_each(starts_.back(), [&](int64_t place) {
      down.convert_operand(inner + place * features, operand + place * down.operand_size());
    });
  }
  down_.run(team);
  if (adapters_) adapters_->finish_down(team, inner, sorted);
  team.for_each_with_scratch(rows, [&](int64_t row, char* scratch) {
    float* const stack = reinterpret_cast<float*>(scratch);
    const int64_t size = down.result_size();
    for (int node = 0; node < tree_.nodes(); ++node) {
      add_results(row, tree_.node(node), sorted, stack);
      std::copy_n(stack, size, y.row(row) + node * size);
    }
  });
}

size_t Mixture::scratch_bytes() const {
  return kMostPendingSums * down_.first().result_size() * sizeof(float);
}

// Leaves the node's sum at the start of `stack`.
void Mixture::add_results(int64_t row, Node node, const float* results, float* stack) const {
  const int64_t count = chosen_.columns, size = down_.first().result_size();
  for (const Leaf* leaf = node.leaves; leaf < node.leaves + node.count; ++leaf, stack += size) {
    std::fill_n(stack, size, 0.f);
    for (int64_t pair = row * count; pair < (row + 1) * count; ++pair) {
      if (places_[pair] < starts_[leaf->begin] || places_[pair] >= starts_[leaf->end]) continue;
      const float weight = weights_.data[pair], *result = results + places_[pair] * size;
      for (int64_t i = 0; i < size; ++i) stack[i] += weight * result[i];
    }
    for (int n = leaf->additions; n > 0; --n, stack -= size) {
      for (int64_t i = 0; i < size; ++i) stack[i - size] += stack[i];
    }
  }
}

}  // namespace rollout
