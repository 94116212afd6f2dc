// LoRA adapters in numbered slots, and the plan of which rows take which in the current step.
//
// rollout_engine/kernels/lora.py documents them. Programs look an adapter up when they run, so they
// outlive it.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/device.h"
#include "cpu/sum_tree.h"

namespace rollout {

// An adapter's factors for one part of a matrix. Both are empty if it leaves that part alone.
struct LoraFactors {
  Strips a, b;
  float scale;
};

// A matrix that adapters may change, or one half of a layer's experts.
struct LoraSite {
  std::vector<int> parts;  // the outputs of each
  SumTree tree;            // over the inputs
  int matrices;
  int64_t first_part;  // among the parts of all the pool's matrices
  int rank = 0;        // the largest that it has ever held
};

// The rows of a step, in an order that brings those with the same factors together.
struct LoraRows {
  // Few enough rows for one task. They take the same slot, and the same matrix of a site.
  struct Run {
    int slot, matrix, first, count;
  };

  std::vector<int32_t> inputs, outputs;  // each row's place in a product's operand and its result
  std::vector<Run> runs;

  // The row at `place` in that order. Places must come one after another.
  void add_to_runs(int place, int slot, int matrix);
};

class LoraPool {
 public:
  using SiteShape = std::tuple<std::vector<int>, SumTree, int>;  // parts, tree and matrices
  // The number of a part, counted through all sites and their matrices; then A, B and the scale.
  using Source = std::tuple<int64_t, Grid<float>, Grid<float>, float>;

  LoraPool(Device& device, const std::vector<SiteShape>& sites);

  // Returns whether a site's rank has grown. If it throws, nothing has changed.
  bool write(int slot, const std::vector<Source>& sources);
  void plan(Span<int32_t> slots);
  // The rows that go on after the last layer's attention, as in KvCache.
  void select_rows(Span<int32_t> rows);

  Device& device() const { return device_; }
  const LoraSite& site(int index) const;
  // The planned rows or the selected ones, whichever number `count`.
  const LoraRows& rows(int64_t count) const;
  // For each of the matrix's parts. It is null if the slot is empty.
  const LoraFactors* factors(int slot, const LoraSite& site, int matrix) const;

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  using Storage = std::unique_ptr<float[], Free>;

  struct Adapter {
    std::vector<LoraFactors> factors;
    Storage storage;
    int64_t floats = 0;
  };

  static Storage allocate(int64_t floats);
  int site_of(int64_t part) const;
  void check(const Source& source) const;
  int64_t packed_floats(Grid<float> factor) const;
  void pack(const std::vector<Source>& sources, Adapter& adapter) const;

  Device& device_;
  std::vector<LoraSite> sites_;
  int64_t part_count_ = 0;
  std::map<int, Adapter> adapters_;
  std::vector<int32_t> slots_;
  LoraRows planned_, selected_;
};

}  // namespace rollout
