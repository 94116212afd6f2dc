#include "cpu/lora_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "cpu/check.h"

namespace rollout {
namespace {

void group_by_slot(const std::vector<int32_t>& slots, LoraRows& rows) {
  rows.inputs.resize(slots.size());
  std::iota(rows.inputs.begin(), rows.inputs.end(), 0);
  std::stable_sort(rows.inputs.begin(), rows.inputs.end(),
                   [&](int32_t a, int32_t b) { return slots[a] < slots[b]; });
  rows.outputs = rows.inputs;
  rows.runs.clear();
  for (size_t place = 0; place < slots.size(); ++place) {
    rows.add_to_runs(place, slots[rows.inputs[place]], 0);
  }
}

}  // namespace

void LoraRows::add_to_runs(int place, int slot, int matrix) {
  constexpr int kMostRows = 16;
  if (runs.empty() || runs.back().slot != slot || runs.back().matrix != matrix ||
      runs.back().count == kMostRows) {
    runs.push_back({slot, matrix, place, 0});
  }
  ++runs.back().count;
}

LoraPool::LoraPool(Device& device, const std::vector<SiteShape>& sites) : device_(device) {
  for (const auto& [parts, tree, matrices] : sites) {
    require(matrices > 0 && !parts.empty() && *std::min_element(parts.begin(), parts.end()) > 0,
            "a site needs matrices, and each of their parts needs outputs");
    sites_.push_back({parts, tree, matrices, part_count_});
    part_count_ += matrices * parts.size();
  }
}

const LoraSite& LoraPool::site(int index) const {
  require(index >= 0 && index < int(sites_.size()), "the pool has no such site");
  return sites_[index];
}

int LoraPool::site_of(int64_t part) const {
  const auto starts_by = [part](const LoraSite& site) { return site.first_part <= part; };
  return std::partition_point(sites_.begin(), sites_.end(), starts_by) - sites_.begin() - 1;
}

void LoraPool::check(const Source& source) const {
  const auto& [part, a, b, scale] = source;
  require(part >= 0 && part < part_count_, "the pool has no such part");
  const LoraSite& site = sites_[site_of(part)];
  const int outputs = site.parts[(part - site.first_part) % site.parts.size()];
  require(a.rows >= 1 && a.rows <= kMaxRank, "an adapter's rank must be from 1 to 1024");
  require(a.columns == site.tree.terms() && b.has_shape(outputs, a.rows),
          "an adapter's factors do not fit their matrix");
}

int64_t LoraPool::packed_floats(Grid<float> factor) const {
  return round_up(factor.rows, device_.kernels().lanes) * factor.columns;
}

// A step streams every adapter that it uses, so a large one goes on huge pages like the weights.
LoraPool::Storage LoraPool::allocate(int64_t floats) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t bytes = floats * sizeof(float);
  const int64_t unit = bytes >= 2 * kHugePage ? kHugePage : kCacheLine;
  Storage storage(static_cast<float*>(std::aligned_alloc(unit, round_up(bytes, unit))));
  if (!storage) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  if (unit == kHugePage) madvise(storage.get(), round_up(bytes, unit), MADV_HUGEPAGE);
#endif
  return storage;
}

bool LoraPool::write(int slot, const std::vector<Source>& sources) {
  require(slot >= 0, "a slot cannot be negative");
  int64_t floats = 0;
  std::vector<bool> given(part_count_);
  for (const Source& source : sources) {
    check(source);
    require(!given[std::get<0>(source)], "an adapter has one pair of factors for a part");
    given[std::get<0>(source)] = true;
    floats += packed_floats(std::get<1>(source)) + packed_floats(std::get<2>(source));
  }
  if (sources.empty()) {
    adapters_.erase(slot);
    return false;
  }
  // A successor of the same size takes over the memory, since new pages cost more than the copy.
  const auto last = adapters_.find(slot);
  const bool fits = last != adapters_.end() && last->second.floats == floats;
  Adapter fresh{std::vector<LoraFactors>(part_count_), fits ? nullptr : allocate(floats), floats};
  bool grown = false;
  device_.team().run(0, [&](Team&) {
    Adapter& adapter = adapters_[slot];  // nothing after this can fail
    if (fits) fresh.storage = std::move(adapter.storage);
    adapter = std::move(fresh);
    pack(sources, adapter);
    for (const auto& [part, a, b, scale] : sources) {
      int& rank = sites_[site_of(part)].rank;
      if (a.rows > rank) rank = a.rows, grown = true;
    }
  });
  return grown;
}

void LoraPool::pack(const std::vector<Source>& sources, Adapter& adapter) const {
  float* next = adapter.storage.get();
  const auto place = [&](Grid<float> factor) {
    return Strips{std::exchange(next, next + packed_floats(factor)), int(factor.rows),
                  int(factor.columns)};
  };
  for (const auto& [part, a, b, scale] : sources) {
    adapter.factors[part] = {place(a), place(b), scale};
  }
  device_.team().for_each(2 * sources.size(), [&](int64_t task) {
    const auto& [part, a, b, scale] = sources[task / 2];
    const Strips& strips = task % 2 ? adapter.factors[part].b : adapter.factors[part].a;
    device_.kernels().pack_strips((task % 2 ? b : a).data, strips.outputs, strips.depth,
                                  strips.data);
  });
}

void LoraPool::plan(Span<int32_t> slots) {
  slots_.assign(slots.begin(), slots.end());
  group_by_slot(slots_, planned_);
  group_by_slot({}, selected_);
}

void LoraPool::select_rows(Span<int32_t> rows) {
  std::vector<int32_t> slots;
  for (int32_t row : rows) {
    require(row >= 0 && row < int64_t(slots_.size()), "a selected row has not been planned");
    slots.push_back(slots_[row]);
  }
  group_by_slot(slots, selected_);
}

const LoraRows& LoraPool::rows(int64_t count) const {
  if (count == int64_t(planned_.inputs.size())) return planned_;
  require(count == int64_t(selected_.inputs.size()),
          "the adapters were planned for another number of rows");
  return selected_;
}

const LoraFactors* LoraPool::factors(int slot, const LoraSite& site, int matrix) const {
  const auto adapter = adapters_.find(slot);
  if (adapter == adapters_.end()) return nullptr;
  return &adapter->second.factors[site.first_part + matrix * site.parts.size()];
}

}  // namespace rollout
