#include "cpu/state_cache.h"

#include <algorithm>
#include <cstring>

#include "cpu/check.h"

namespace rollout {

StateCache::StateCache(Device& device, Grid<float> storage, int layers, int key_heads,
                       int value_heads, int key_dim, int value_dim, int conv_size)
    : device_(device),
      storage_(storage),
      layers_(layers),
      shape_{key_heads, value_heads, key_dim, value_dim, conv_size} {
  require(std::min({layers, key_heads, value_heads, key_dim, value_dim, conv_size}) > 0 &&
              value_heads % key_heads == 0,
          "the sizes must be positive, and key_heads must divide value_heads");
  const int group = value_heads / key_heads;
  shape_.padded_value_dim = round_up(value_dim, kPageSize);
  shape_.channels = 2 * key_dim + group * value_dim;
  shape_.keys_offset = round_up(int64_t(conv_size - 1 + kPageSize) * shape_.channels, kPageSize);
  shape_.heads_offset = shape_.keys_offset + kPageSize * key_dim;
  shape_.head_floats = int64_t(key_dim + kPageSize) * shape_.padded_value_dim + kPageSize;
  shape_.block_floats = shape_.heads_offset + group * shape_.head_floats;
  shape_.slot_floats = shape_.block_floats * key_heads * layers;
  require(storage.columns == shape_.slot_floats, "a slot has the wrong size");
}

void StateCache::check_slot(int32_t slot) const {
  require(slot >= 0 && slot < storage_.rows, "a slot lies outside the states");
}

void StateCache::plan(Span<int32_t> positions, Span<int32_t> slots, Grid<int32_t> runs) {
  positions_.clear();  // a refused plan leaves nothing to run
  runs_.clear();
  require(slots.size == positions.size, "each row needs one position and one slot");
  require(runs.columns == 3, "a run is a first row, a number of rows and a source");
  for (int32_t slot : slots) check_slot(slot);
  int64_t end = 0;
  for (int64_t i = 0; i < runs.rows; ++i) {
    const Run run{runs.row(i)[0], runs.row(i)[1], runs.row(i)[2]};
    require(run.first_row == end && run.rows > 0 && end + run.rows <= positions.size,
            "the runs must cover the rows in order");
    require(positions[end] >= 0, "a position cannot be negative");
    if (run.source != kBegun) check_slot(run.source);
    for (int64_t row = end + 1; row < end + run.rows; ++row) {
      require(positions[row] == positions[row - 1] + int64_t(1) &&
                  (slots[row] == slots[row - 1] || positions[row] % kPageSize == 0),
              "a run must have consecutive positions, and one slot for each page");
    }
    end += run.rows;
    runs_.push_back(run);
  }
  require(end == positions.size, "the runs must cover the rows in order");
  slots_.assign(slots.begin(), slots.end());
  positions_.assign(positions.begin(), positions.end());
}

void StateCache::copy_states(Grid<int32_t> copies) {
  require(copies.columns == 2, "a copy is a source slot and a target slot");
  for (int32_t slot : Span<int32_t>{copies.data, 2 * copies.rows}) check_slot(slot);
  const int64_t size = shape_.block_floats;
  device_.team().run(0, [&](Team& team) {
    team.for_each(layers_ * shape_.key_heads, [&](int64_t block) {
      for (int64_t i = 0; i < copies.rows; ++i) {
        std::memmove(storage_.row(copies.row(i)[1]) + block * size,
                     storage_.row(copies.row(i)[0]) + block * size, size * sizeof(float));
      }
    });
  });
}

DeltaLayer StateCache::layer(int index, Grid<float> conv, Span<float> a_log, Span<float> dt_bias,
                             Span<float> norm, float eps) const {
  require(index >= 0 && index < layers_, "the states have no such layer");
  require(conv.rows == shape_.conv_size && conv.columns == shape_.key_heads * shape_.channels &&
              a_log.size == shape_.value_heads && dt_bias.size == shape_.value_heads &&
              norm.size == shape_.value_dim,
          "a recurrent layer's weights have the wrong sizes");
  float* const blocks = storage_.data + index * shape_.key_heads * shape_.block_floats;
  return {shape_, blocks, conv.data, a_log.data, dt_bias.data, norm.data, eps};
}

void StateCache::run(Team& team, const DeltaLayer& layer, const float* qkvz, const float* ba,
                     float* y) const {
  // A run's heads lie one after another in its slot, so a thread reads long streams of memory.
  const int heads = shape_.key_heads;
  team.for_each_with_scratch(runs_.size() * heads, [&](int64_t task, char* scratch) {
    const Run& run = runs_[task / heads];
    const DeltaTask work{qkvz,          ba,       y,          positions_.data(), slots_.data(),
                         run.first_row, run.rows, run.source, int(task % heads)};
    device_.kernels().gated_delta_rule(layer, work, scratch);
  });
}

}  // namespace rollout
