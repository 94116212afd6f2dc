// The backward pass of attention over a tree of tokens, for a run of its rows and one KV head.
//
// The rows are in depth-first order, so a stack holds the keys and values on the path to the
// current row, by position, and each branch is plain causal attention over that stack. A key's
// gradient is complete when it leaves the stack.
//
// A tile of queries lies along the lanes. Its scores against the whole path are kept, so the
// softmax needs nothing from the forward pass, and each of the five products is computed once.
#pragma once

#include <initializer_list>

#include "cpu/simd/pages.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/transpose.h"

namespace rollout {
namespace {

constexpr int kTileQueries = 64;
constexpr int kTileVectors = kTileQueries / kLanes;
constexpr int kKeyBlock = 48;          // keys whose weights and their gradients stay in L1 together
constexpr float kLeastExponent = -40;  // lower weights become 0, or products would be subnormal

// A left operand, which may be transposed.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;
};

template <int Rows, bool Adds>
__attribute__((noinline)) void multiply_strided_tile(Strided a, const float* b, int depth,
                                                     int width, float* c) {
  using Reader = PlainRow<ElementType::kFloat32, 2>;
  Tile<Rows, Reader> tile;
  tile.for_each(
      [&](Floats& sum, int r, int v) { sum = Adds ? load(c + r * width + v * kLanes) : Floats{}; });
  for (int k = 0; k < depth; ++k, a.data += a.column_stride, b += width) {
    tile.add_step([&](int r) { return a.data + r * a.row_stride; },
                  reinterpret_cast<const char*>(b), Reader{});
  }
  tile.for_each([&](Floats sum, int r, int v) { store(c + r * width + v * kLanes, sum); });
}

// c = a @ b, or c += a @ b. Both `b` and `c` have rows of `width`, of which `columns` are wanted.
template <bool Adds>
void multiply_strided(Strided a, const float* b, int rows, int depth, int columns, int width,
                      float* c) {
  for_each_tile<kMatmulRows>(rows, [&](auto height, int64_t first) {
    const Strided part{a.data + first * a.row_stride, a.row_stride, a.column_stride};
    for (int column = 0; column < columns; column += 2 * kLanes) {
      multiply_strided_tile<decltype(height)::value, Adds>(part, b + column, depth, width,
                                                           c + first * width + column);
    }
  });
}

// `x` must have room for whole vectors.
void round_as_stored(const AttentionLayer& layer, float* x) {
  if (layer.type == ElementType::kFloat32) return;
  with_type(layer.type, [&](auto type) {
    constexpr ElementType kType = decltype(type)::value;
    const StoredHead<kType> head(x, layer.head_dim);
    for (int d = 0; d < layer.head_dim; d += kLanes) {
      Floats v;
      PlainRow<kType, 1>::read(reinterpret_cast<const char*>(head.bytes) + d * head.kBytes, &v);
      store(x + d, v * head.scale);
    }
  });
}

// The transpose of prepare_head's rotation. The values of `gradient` lie `stride` apart.
void rotate_back(const AttentionLayer& layer, const float* gradient, int stride,
                 const float* angles, float scale, float* __restrict out) {
  const int half = layer.rotary_dim / 2;
  const float *cos = angles, *sin = angles + half;
  for (int i = 0; i < half; ++i) {
    const float low = gradient[i * stride], high = gradient[(half + i) * stride];
    out[i] = (low * cos[i] + high * sin[i]) * scale;
    out[half + i] = (high * cos[i] - low * sin[i]) * scale;
  }
  for (int i = layer.rotary_dim; i < layer.head_dim; ++i) out[i] = gradient[i * stride] * scale;
}

class PathBackward {
 public:
  static int64_t scratch_floats(const AttentionLayer& layer, int longest) {
    const int64_t width = round_up(layer.head_dim, 2 * kLanes);
    const int stacks = layer.latent ? 3 : 4;
    return longest * (stacks * width + 2 * kTileQueries + 1) + 5 * width * kTileQueries;
  }

  PathBackward(const AttentionLayer& layer, const BackwardTask& task, float* scratch)
      : layer_(layer),
        task_(task),
        group_(layer.heads / layer.kv_heads),
        dim_(layer.head_dim),
        value_dim_(layer.value_dim),
        width_(round_up(dim_, 2 * kLanes)),
        qkv_stride_(layer.qkv_features),
        key_offset_((layer.heads + task.kv_head) * dim_),
        value_offset_(key_offset_ + layer.kv_heads * dim_) {
    const auto take = [&](int64_t floats) { return (scratch += floats) - floats; };
    for (float** stack : {&keys_, &dkeys_, &dvalues_}) *stack = take(task.longest * width_);
    values_ = layer.latent ? keys_ + layer.rotary_dim : take(task.longest * width_);
    for (float** tile : {&queries_, &dy_, &queries_t_, &dy_t_, &dqueries_t_}) {
      *tile = take(width_ * kTileQueries);
      memset(*tile, 0, width_ * kTileQueries * sizeof(float));
    }
    weights_ = take(int64_t(task.longest) * kTileQueries);
    dweights_ = take(int64_t(task.longest) * kTileQueries);
    path_ = reinterpret_cast<int32_t*>(scratch);
  }

  void run() {
    const int32_t* positions = task_.positions;
    for (int i = 0; i < positions[task_.first_row]; ++i) push(task_.ancestors[i]);
    for (int first = task_.first_row, end = first; first < task_.end_row; first = end) {
      pop_to(positions[first]);
      while (end < task_.end_row && positions[end] == depth_) push(end++);
      const int queries = (end - first) * group_;
      for (int query = 0; query < queries; query += kTileQueries) {
        run_tile(first, query, min(kTileQueries, queries - query));
      }
    }
    pop_to(0);
  }

 private:
  void push(int row) {
    const int64_t at = depth_ * width_;
    for (float* stack : {keys_, dkeys_, dvalues_}) {
      memset(stack + at, 0, width_ * sizeof(float));
    }
    const float* qkv = task_.qkv + row * qkv_stride_;
    prepare_head(layer_, qkv + key_offset_, nullptr, angles_of_row(layer_, row, depth_), 1,
                 keys_ + at);
    round_as_stored(layer_, keys_ + at);
    if (!layer_.latent) {
      memcpy(values_ + at, qkv + value_offset_, dim_ * sizeof(float));
      round_as_stored(layer_, values_ + at);
    }
    path_[depth_++] = row;
  }

  void pop_to(int depth) {
    while (depth_ > depth) {
      const int row = path_[--depth_];
      const bool own = row >= task_.first_row;
      float* dkey = own ? task_.dqkv + row * qkv_stride_ + key_offset_
                        : task_.of_ancestors + int64_t(depth_) * (layer_.latent ? 1 : 2) * dim_;
      const float* dvalue = dvalues_ + depth_ * width_;
      rotate_back(layer_, dkeys_ + depth_ * width_, 1, angles_of_row(layer_, row, depth_), 1, dkey);
      if (layer_.latent) {
        for (int d = 0; d < value_dim_; ++d) dkey[layer_.rotary_dim + d] += dvalue[d];
      } else {
        memcpy(dkey + (own ? value_offset_ - key_offset_ : dim_), dvalue, dim_ * sizeof(float));
      }
    }
  }

  // Queries are counted through the heads of each row, from the first row of a branch.
  void run_tile(int branch_row, int first_query, int count) {
    const auto row_of = [&](int q) { return int64_t(branch_row) + (first_query + q) / group_; };
    const auto head_of = [&](int q) { return task_.kv_head * group_ + (first_query + q) % group_; };
    const auto angles_of = [&](int q) { return angles_of_row(layer_, row_of(q), at_[q]); };
    for (int q = 0; q < kTileQueries; ++q) at_[q] = task_.positions[row_of(min(q, count - 1))];
    for (int q = 0; q < count; ++q) {
      const float* query = task_.qkv + row_of(q) * qkv_stride_ + head_of(q) * dim_;
      const float* dy = task_.dy + (row_of(q) * layer_.heads + head_of(q)) * value_dim_;
      prepare_head(layer_, query, nullptr, angles_of(q), layer_.scale, queries_ + q * width_);
      memcpy(dy_ + q * width_, dy, value_dim_ * sizeof(float));
    }
    transpose_tile(queries_, dim_, queries_t_);
    transpose_tile(dy_, value_dim_, dy_t_);
    begin_ = layer_.window ? max(0, at_[0] - layer_.window + 1) : 0;
    keys_seen_ = at_[count - 1] + 1 - begin_;
    // Lanes past `count` hold earlier queries or zeros, and nothing reads their results.
    vectors_ = round_up(count, 2 * kLanes) / kLanes;

    score(keys_, queries_t_, dim_, count, weights_);
    score(values_, dy_t_, value_dim_, count, dweights_);
    softmax();
    memset(dqueries_t_, 0, dim_ * kTileQueries * sizeof(float));
    for (int key = 0; key < keys_seen_; key += kKeyBlock) {
      add_gradients(key, min(kKeyBlock, keys_seen_ - key), count);
    }
    for (int q = 0; q < count; ++q) {
      rotate_back(layer_, dqueries_t_ + q, kTileQueries, angles_of(q), layer_.scale,
                  task_.dqkv + row_of(q) * qkv_stride_ + head_of(q) * dim_);
    }
  }

  // From [query][dimension] to [dimension][query].
  void transpose_tile(const float* tile, int dim, float* transposed) const {
    Words square[kLanes];
    for (int q = 0; q < kTileQueries; q += kLanes) {
      for (int d = 0; d < dim; d += kLanes) {
        for (int i = 0; i < kLanes; ++i) square[i] = load<Words>(tile + (q + i) * width_ + d);
        transpose(square);
        for (int i = 0; i < kLanes; ++i) {
          store(transposed + (d + i) * kTileQueries + q, Floats(square[i]));
        }
      }
    }
  }

  void score(const float* stack, const float* transposed, int dim, int count, float* scores) const {
    multiply_strided<false>({stack + begin_ * width_, width_, 1}, transposed, keys_seen_, dim,
                            count, kTileQueries, scores);
  }

  // Turns the scores into weights that are not yet normalised.
  void softmax() {
    const int window = layer_.window ? layer_.window : task_.longest;
    Floats peaks[kTileVectors], totals[kTileVectors] = {};
    for (int v = 0; v < vectors_; ++v) peaks[v] = splat(-kInfinity), means_[v] = Floats{};
    for_each_vector(0, keys_seen_, [&](int key, int v, float* weight, float*) {
      const Ints distance = load<Ints>(at_ + v * kLanes) - (begin_ + key);
      const Floats score = (distance >= 0) & (distance < window) ? load(weight) : splat(-kInfinity);
      store(weight, score);
      peaks[v] = max(peaks[v], score);
    });
    for_each_vector(0, keys_seen_, [&](int, int v, float* weight, float* dweight) {
      const Floats exponent = load(weight) - peaks[v];
      const Floats p = exponent < kLeastExponent ? Floats{} : exp_nonpositive(exponent);
      store(weight, p);
      totals[v] += p;
      means_[v] = fma(p, load(dweight), means_[v]);
    });
    for (int v = 0; v < vectors_; ++v) {
      inverse_totals_[v] = 1.f / totals[v];
      means_[v] *= inverse_totals_[v];
    }
  }

  void add_gradients(int64_t first, int keys, int count) {
    for_each_vector(first, keys, [&](int, int v, float* weight, float* dweight) {
      const Floats p = load(weight) * inverse_totals_[v];
      store(weight, p);
      store(dweight, p * (load(dweight) - means_[v]));
    });
    const float *weights = weights_ + first * kTileQueries,
                *dscores = dweights_ + first * kTileQueries;
    const int64_t at = (begin_ + first) * width_;
    multiply_strided<true>({weights, kTileQueries, 1}, dy_, keys, count, value_dim_, width_,
                           dvalues_ + at);
    multiply_strided<true>({dscores, kTileQueries, 1}, queries_, keys, count, dim_, width_,
                           dkeys_ + at);
    multiply_strided<true>({keys_ + at, 1, width_}, dscores, dim_, keys, count, kTileQueries,
                           dqueries_t_);
  }

  template <class Function>
  ROLLOUT_INLINE void for_each_vector(int first_key, int keys, Function function) const {
    const int vectors = vectors_;
    float *weights = weights_, *dweights = dweights_;
    for (int key = first_key; key < first_key + keys; ++key) {
      for (int v = 0; v < vectors; ++v) {
        const int64_t at = int64_t(key) * kTileQueries + v * kLanes;
        function(key, v, weights + at, dweights + at);
      }
    }
  }

  const AttentionLayer& layer_;
  const BackwardTask& task_;
  const int group_, dim_;  // the query heads for each KV head, and their size
  const int value_dim_;
  const int64_t width_;  // a key's size, padded to whole tiles
  const int64_t qkv_stride_, key_offset_, value_offset_;

  // The stack, as [position][width].
  float *keys_, *values_, *dkeys_, *dvalues_;
  int32_t* path_;  // the row at each position
  int depth_ = 0;

  // The current tile. It sees `keys_seen_` positions from `begin_` on.
  float *queries_, *dy_;                    // [query][width]
  float *queries_t_, *dy_t_, *dqueries_t_;  // [dimension][query]
  float *weights_, *dweights_;              // [key][query]
  int32_t at_[kTileQueries];                // each query's position
  Floats inverse_totals_[kTileVectors];
  Floats means_[kTileVectors];  // of the weights' gradients, under the weights
  int begin_, keys_seen_, vectors_;
};

size_t attention_backward_scratch_bytes(const AttentionLayer& layer, int longest) {
  return PathBackward::scratch_floats(layer, longest) * sizeof(float);
}

void attention_backward(const AttentionLayer& layer, const BackwardTask& task, char* scratch) {
  PathBackward(layer, task, reinterpret_cast<float*>(scratch)).run();
}

}  // namespace
}  // namespace rollout
