#include "cpu/expert_adapters.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {

ExpertAdapters::ExpertAdapters(const LoraPool& pool, int gate_up_site, int down_site, Grid<float> x,
                               Grid<float> workspace)
    : gate_up_(pool, gate_up_site, 0), down_(pool, down_site, 0), x_(x), workspace_(workspace) {}

int64_t ExpertAdapters::check_fit(const Matrix& gate_up, int experts, int64_t choices) const {
  const int features = gate_up.panels().inputs, inner = gate_up.panels().outputs;
  const auto fits = [&](const LoraProducts& half, int inputs, int outputs) {
    const LoraSite& site = half.site();
    return site.matrices == experts && site.tree.nodes() == 1 && site.tree.terms() == inputs &&
           half.outputs() == outputs;
  };
  require(gate_up.gated() && fits(gate_up_, features, 2 * inner) && fits(down_, inner, features),
          "the adapters' sites do not fit the experts");
  const int64_t pair_size = 2 * inner + std::max(gate_up_.node_size(), down_.node_size());
  require(x_.columns == features && workspace_.columns == choices * pair_size,
          "a buffer has the wrong number of columns");
  return std::min(x_.rows, workspace_.rows);
}

void ExpertAdapters::check_ranks() const {
  gate_up_.check_rank();
  down_.check_rank();
}

// The step's rows come grouped by slot, so dealing their pairs out keeps each expert's so.
void ExpertAdapters::plan(int64_t rows, int64_t choices, const std::vector<int64_t>& starts,
                          const std::vector<int32_t>& places) {
  const LoraRows& step = down_.pool().rows(rows);
  LoraRows& pairs = gate_up_rows_;
  for (auto* each : {&pairs.inputs, &pairs.outputs, &slots_}) each->resize(starts.back());
  ends_ = starts;
  for (const LoraRows::Run& run : step.runs) {
    for (int index = run.first; index < run.first + run.count; ++index) {
      const int32_t row = step.inputs[index];
      for (int64_t pair = row * choices; pair < (row + 1) * choices; ++pair) {
        const int32_t place = places[pair];
        if (place >= starts.back()) continue;  // another rank has its expert
        const auto next_start = std::upper_bound(starts.begin(), starts.end(), place);
        const int64_t at = ends_[next_start - starts.begin() - 1]++;
        pairs.inputs[at] = row, pairs.outputs[at] = place, slots_[at] = run.slot;
      }
    }
  }
  pairs.runs.clear();
  for (size_t expert = 0; expert + 1 < starts.size(); ++expert) {
    for (int64_t at = starts[expert]; at < starts[expert + 1]; ++at) {
      pairs.add_to_runs(at, slots_[at], expert);
    }
  }
  down_rows_ = pairs;
  down_rows_.inputs = pairs.outputs;
}

void ExpertAdapters::finish_gate_up(Team& team, Epilogue epilogue, float* inner) const {
  gate_up_.shrink(team, gate_up_rows_, x_.data, shrunk());
  gate_up_.expand(team, gate_up_rows_, shrunk(), halves());
  const int64_t size = gate_up_.outputs() / 2;
  for_each_row(team, gate_up_rows_.inputs.size(), [&](int64_t place) {
    device().kernels().swiglu(epilogue, halves() + place * 2 * size, size, inner + place * size);
  });
}

void ExpertAdapters::finish_down(Team& team, float* inner, float* results) const {
  down_.shrink(team, down_rows_, inner, shrunk());
  down_.expand(team, down_rows_, shrunk(), results);
}

}  // namespace rollout
