// The gated delta rule, for one key head of consecutive tokens.
//
// A head's matrix S is that of the page's start. For the token t of the page, with w(j) as the
// product of the decays after token j up to t, and W as that of all of them:
//
//   recalled(x) = W * (x @ S) + the sum over j < t of w(j) * (x . key[j]) * delta[j]
//   delta[t]    = beta * (value - recalled(key[t]))
//   output      = recalled(query) + (query . key[t]) * delta[t]
//
// Every sum adds its terms in order in one accumulator, so a token's bits do not depend on how many
// tokens the step has.
#pragma once

#include "cpu/simd/panels.h"
#include "cpu/simd/tile.h"

namespace rollout {
namespace {

// Everything here is a product with a strip, which has 16 columns.
constexpr int kStripVectors = kPageSize / kLanes;
constexpr int kStripRows = kAccumulators / kStripVectors < 8 ? kAccumulators / kStripVectors : 8;

template <class T>
struct StridedRows {
  T* data;
  int64_t stride;

  ROLLOUT_INLINE T* row(int index) const { return data + index * stride; }
  ROLLOUT_INLINE StridedRows from(int index) const { return {row(index), stride}; }
};
using Source = StridedRows<const float>;
using Target = StridedRows<float>;

// y = scale * start + x @ strip, or only the product if `start` has no data.
template <int Rows>
ROLLOUT_INLINE void strip_tile(Source x, Source strip, int depth, float scale, Source start,
                               Target y) {
  Floats sums[Rows][kStripVectors];
  ROLLOUT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ROLLOUT_UNROLL
    for (int v = 0; v < kStripVectors; ++v)
      sums[r][v] = start.data ? load(start.row(r) + v * kLanes) * scale : Floats{};
  }
  for (int i = 0; i < depth; ++i) {
    Floats columns[kStripVectors];
    ROLLOUT_UNROLL
    for (int v = 0; v < kStripVectors; ++v) columns[v] = load(strip.row(i) + v * kLanes);
    ROLLOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat(x.row(r)[i]);
      ROLLOUT_UNROLL
      for (int v = 0; v < kStripVectors; ++v) fma_into(sums[r][v], factor, columns[v]);
    }
  }
  ROLLOUT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ROLLOUT_UNROLL
    for (int v = 0; v < kStripVectors; ++v) store(y.row(r) + v * kLanes, sums[r][v]);
  }
}

void strip_product(int rows, Source x, Source strip, int depth, float scale, Source start,
                   Target y) {
  for (int first = 0; first < rows; first += kStripRows) {
    with_constant<kStripRows>(min(kStripRows, rows - first), [&](auto count) {
      strip_tile<decltype(count)::value>(x.from(first), strip, depth, scale, start.from(first),
                                         y.from(first));
    });
  }
}

ROLLOUT_INLINE float sum_of_squares(const float* x, int size) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats v = load_some(x + i, size - i);
    squares = fma(v, v, squares);
  }
  return sum_lanes(squares);
}

class DeltaRun {
 public:
  static size_t scratch_floats(const DeltaShape& s) {
    return kPageSize * (s.channels + 2 * (s.key_dim + kPageSize + s.padded_value_dim));
  }

  DeltaRun(const DeltaLayer& layer, const DeltaTask& task, float* scratch)
      : layer_(layer),
        shape_(layer.shape),
        task_(task),
        group_(shape_.value_heads / shape_.key_heads),
        width_(shape_.padded_value_dim),
        key_features_(shape_.key_heads * shape_.key_dim),
        value_features_(shape_.value_heads * shape_.value_dim),
        recalled_{scratch, width_},
        overlaps_{recalled_.row(2 * kPageSize), kPageSize},
        probes_{overlaps_.row(2 * kPageSize), shape_.key_dim},
        convolved_{probes_.row(2 * kPageSize), shape_.channels} {}

  void run() {
    int32_t source = task_.source;
    for (int row = task_.first_row, end = row + task_.rows, count; row < end; row += count) {
      const int position = task_.positions[row], first = position % kPageSize;
      count = min(kPageSize - first, end - row);
      block_ = block_of(task_.slots[row]);
      if (position == 0) {
        memset(block_, 0, shape_.block_floats * sizeof(float));
      } else if (first == 0 && source != kBegun) {
        begin_page(block_of(source));
      }
      run_tokens(row, first, count);
      source = task_.slots[row];
    }
  }

 private:
  struct Head {
    float *matrix, *deltas, *decays;
  };

  float* block_of(int32_t slot) const {
    return layer_.blocks + slot * shape_.slot_floats + task_.key_head * shape_.block_floats;
  }

  Head head_of(float* block, int index) const {
    float* const matrix = block + shape_.heads_offset + index * shape_.head_floats;
    float* const deltas = matrix + shape_.key_dim * width_;
    return {matrix, deltas, deltas + kPageSize * width_};
  }

  // Adds a full page's tokens to its matrices. `full` may be this page's own block.
  void begin_page(float* full) {
    const int dim = shape_.key_dim, channels = shape_.channels;
    memmove(block_, full + kPageSize * channels, (shape_.conv_size - 1) * channels * sizeof(float));
    const Target weighted = recalled_;
    for (int index = 0; index < group_; ++index) {
      const Head from = head_of(full, index), to = head_of(block_, index);
      float decay = 1;
      for (int j = kPageSize - 1; j >= 0; decay *= from.decays[j--]) {
        for (int i = 0; i < width_; ++i) weighted.row(j)[i] = from.deltas[j * width_ + i] * decay;
      }
      for (int i = 0; i < width_; i += kPageSize) {
        strip_product(dim, {full + shape_.keys_offset, kPageSize}, {weighted.data + i, width_},
                      kPageSize, decay, {from.matrix + i * dim, kPageSize},
                      {to.matrix + i * dim, kPageSize});
      }
    }
  }

  // They are the page's tokens from `first` on.
  void run_tokens(int row, int first, int count) {
    const int dim = shape_.key_dim;
    const Source probes{probes_.data, dim};
    for (int t = 0; t < count; ++t) prepare_token(row + t, first + t, t);
    // The columns of later tokens hold anything, and their results are never read.
    strip_product(2 * count, probes, {block_ + shape_.keys_offset, kPageSize}, dim, 0, {},
                  overlaps_);
    for (int index = 0; index < group_; ++index) {
      const Head head = head_of(block_, index);
      for (int i = 0; i < width_; i += kPageSize) {
        strip_product(2 * count, probes, {head.matrix + i * dim, kPageSize}, dim, 0, {},
                      {recalled_.data + i, width_});
      }
      for (int t = 0; t < count; ++t) finish_token(head, index, row + t, first + t, t);
    }
  }

  // Token `t` of this call is row `row` of the step, and entry `entry` of the page.
  void prepare_token(int row, int entry, int t) {
    const int dim = shape_.key_dim, values = group_ * shape_.value_dim, head = task_.key_head;
    convolve(row, entry, t, 0, head * dim, dim);
    convolve(row, entry, t, dim, key_features_ + head * dim, dim);
    convolve(row, entry, t, 2 * dim, 2 * key_features_ + head * values, values);

    constexpr float kUnitEps = 1e-6f;
    const float *query = convolved_.row(t), *key = query + dim;
    const float query_scale = 1 / sqrtf((sum_of_squares(query, dim) + kUnitEps) * dim);
    const float key_scale = 1 / sqrtf(sum_of_squares(key, dim) + kUnitEps);
    float *const unit_key = probes_.row(2 * t), *const unit_query = probes_.row(2 * t + 1);
    for (int i = 0; i < dim; ++i) unit_key[i] = key[i] * key_scale;
    for (int i = 0; i < dim; ++i) unit_query[i] = query[i] * query_scale;
    float* const keys = block_ + shape_.keys_offset + entry;
    for (int i = 0; i < dim; ++i) keys[i * kPageSize] = unit_key[i];
  }

  // For `size` of the block's channels from `channel` on, which start at `column` in a row.
  void convolve(int row, int entry, int t, int channel, int column, int size) {
    const int taps = shape_.conv_size, all_channels = shape_.key_heads * shape_.channels;
    const Target inputs{block_ + entry * shape_.channels + channel, shape_.channels};
    memcpy(inputs.row(taps - 1), qkvz_of(row) + column, size * sizeof(float));
    for (int i = 0; i < size; i += kLanes) {
      Floats sum{};
      for (int tap = 0; tap < taps; ++tap) {
        const Floats weights = load_some(layer_.conv + tap * all_channels + column + i, size - i);
        sum = fma(weights, load_some(inputs.row(tap) + i, size - i), sum);
      }
      store_some(convolved_.row(t) + channel + i, silu(sum), size - i);
    }
  }

  void finish_token(const Head& head, int index, int row, int entry, int t) {
    const int own = task_.key_head * group_ + index, dim = shape_.value_dim;
    const float* const ba = task_.ba + int64_t(row) * 2 * shape_.value_heads;
    const float beta = 1 / (1 + expf(-ba[own]));
    const float step = ba[shape_.value_heads + own] + layer_.dt_bias[own];
    const float softplus = step > 20 ? step : log1pf(expf(step));
    float decay = head.decays[entry] = expf(-expf(layer_.a_log[own]) * softplus);

    const Target overlaps = overlaps_.from(2 * t), recalled = recalled_.from(2 * t);
    float weights[2][kPageSize];
    for (int j = entry - 1; j >= 0; decay *= head.decays[j--]) {
      for (int probe = 0; probe < 2; ++probe) weights[probe][j] = overlaps.row(probe)[j] * decay;
    }
    for (int i = 0; i < width_; i += kPageSize) {
      strip_tile<2>({weights[0], kPageSize}, {head.deltas + i, width_}, entry, decay,
                    {recalled.data + i, width_}, {recalled.data + i, width_});
    }

    const float* const value = convolved_.row(t) + 2 * shape_.key_dim + index * dim;
    float *const delta = head.deltas + entry * width_, *const output = recalled.row(1);
    const float own_overlap = overlaps.row(1)[entry];
    for (int i = 0; i < dim; ++i) delta[i] = beta * (value[i] - recalled.data[i]);
    for (int i = 0; i < dim; ++i) output[i] += own_overlap * delta[i];

    const float scale = 1 / sqrtf(sum_of_squares(output, dim) / dim + layer_.eps);
    const float* const z = qkvz_of(row) + 2 * key_features_ + value_features_ + own * dim;
    float* const y = task_.y + int64_t(row) * value_features_ + own * dim;
    for (int i = 0; i < dim; i += kLanes) {
      const int count = dim - i;
      const Floats normed = load(output + i) * scale * load_some(layer_.norm + i, count);
      store_some(y + i, normed * silu(load_some(z + i, count)), count);
    }
  }

  const float* qkvz_of(int row) const {
    return task_.qkvz + int64_t(row) * 2 * (key_features_ + value_features_);
  }

  const DeltaLayer& layer_;
  const DeltaShape& shape_;
  const DeltaTask& task_;
  const int group_, width_, key_features_, value_features_;
  // The first three have two rows for each token: one for its key, and one for its query.
  const Target recalled_;  // from the matrix, and then from the page's earlier tokens too
  const Target overlaps_;  // with each key of the page
  const Target probes_;
  const Target convolved_;
  float* block_ = nullptr;
};

size_t delta_scratch_bytes(const DeltaShape& shape) {
  return DeltaRun::scratch_floats(shape) * sizeof(float);
}

void gated_delta_rule(const DeltaLayer& layer, const DeltaTask& task, char* scratch) {
  DeltaRun(layer, task, reinterpret_cast<float*>(scratch)).run();
}

}  // namespace
}  // namespace rollout
