// Paged attention over segments, for one tile of rows and one KV head.
//
// Keys are taken in splits of fixed positions, whose scores stay in the cache. A split has two
// passes: its scores and their maximum, and then the weighted sum of values. Each sum runs over a
// row's keys in order, masked keys add an exact zero, and the splits are folded in order. So a
// row's bits depend neither on its tile, nor on where its pages are cut into segments, nor on which
// thread takes which split.
#pragma once

#include "cpu/simd/attention_fold.h"
#include "cpu/simd/pages.h"
#include "cpu/simd/tile.h"

namespace rollout {
namespace {

constexpr int kPageVectors = kPageSize / kLanes;
constexpr int kQueryRows = kAccumulators / (kMostRuns * kPageVectors);
constexpr int kBlockPages = 4;  // pages whose values and weights stay in L1 together

// A row of 16 from each of `Runs` runs: of keys in several pages, or of values' dimensions.
template <ElementType Type, int Runs>
using PageRows = MultiPanelReader<PlainRow<Type, kPageVectors>, Runs>;

// Keeps up with a reader of several runs.
template <int Runs>
struct RepeatedLookahead {
  Lookahead lookahead;

  ROLLOUT_INLINE void advance() {
    ROLLOUT_UNROLL
    for (int run = 0; run < Runs; ++run) lookahead.advance();
  }
};

// The keys [begin, end) of a segment.
struct KeyRange {
  int begin, end;
};

// One page, and the queries of the tile that read it.
struct PageRead {
  const char* keys;
  float* scores;  // [query][kPageSize]
  int segment;
  int split;
  int first_key;
  int key_count;  // later slots may hold anything, so their values are never read
};

template <int Rows, ElementType Type, int Pages>
__attribute__((noinline)) void score_tile(const float* queries, int dim, const PageRead* reads,
                                          int score_offset, MultiPanelLookahead<Pages>& lookahead) {
  Tile<Rows, PageRows<Type, Pages>> tile;
  tile.clear();
  tile.accumulate(queries, dim, reads[0].keys, dim, lookahead,
                  {{}, reads[Pages - 1].keys - reads[0].keys});
  float* const scores[] = {reads[0].scores + score_offset, reads[Pages - 1].scores + score_offset};
  tile.for_each([&](Floats sum, int r, int v) {
    store(scores[v / kPageVectors] + r * kPageSize + v % kPageVectors * kLanes, sum);
  });
}

// Adds a block of pages to `Runs` times 16 dimensions of `Rows` outputs.
template <int Rows, ElementType Type, int Runs>
__attribute__((noinline)) void weigh_tile(const PageRead* reads, int count, int score_offset,
                                          int value_offset, Lookahead* lookaheads, float* outputs,
                                          int stride) {
  using Reader = PageRows<Type, Runs>;
  Tile<Rows, Reader> tile;
  tile.for_each([&](Floats& sum, int r, int v) { sum = load(outputs + r * stride + v * kLanes); });
  for (int i = 0; i < count; ++i) {
    RepeatedLookahead<Runs> ahead{lookaheads[i]};
    tile.accumulate(reads[i].scores + score_offset, kPageSize, reads[i].keys + value_offset,
                    reads[i].key_count, ahead, {{}, kPageSize * Reader::kBytes});
    lookaheads[i] = ahead.lookahead;
  }
  tile.for_each([&](Floats sum, int r, int v) { store(outputs + r * stride + v * kLanes, sum); });
}

class TileAttention {
 public:
  // With a null `scratch`, only scratch_bytes() may be called.
  TileAttention(const AttentionLayer& layer, const RowTile& tile, char* scratch)
      : layer_(layer),
        tile_(tile),
        group_(tile.heads),
        dim_(layer.head_dim),
        padded_dim_(round_up(layer.value_dim, kPageSize)),
        scratch_(scratch) {
    int64_t pages = 0, scores = 0;
    for (int v = 0; v < tile.segment_count; ++v) {
      const int64_t count = ceil_div(tile.segments[v].length, kPageSize);
      pages += count;
      scores += min(count, kSplitKeys / kPageSize) * kPageSize * tile.segments[v].rows * group_;
    }
    const int queries = tile.rows * group_;
    queries_ = take<float>(queries * dim_);
    later_split_ = take<float>(partial_size(layer, tile));
    peaks_ = take<Floats>(queries);
    totals_ = take<Floats>(queries);
    visible_ = take<KeyRange>(tile.rows);
    wanted_ = take<KeyRange>(tile.segment_count);
    reads_ = take<PageRead>(pages);
    scores_ = take<float>(scores);
  }

  size_t scratch_bytes() const { return used_; }

  void run(int kv_head, SplitRange splits, const int32_t* positions, const float* qkv,
           float* result) {
    positions_ = positions;
    list_pages(kv_head, splits);
    const PartialAttention folded(layer_, tile_, result), later(layer_, tile_, later_split_);
    folded.clear();
    for (first_read_ = 0; first_read_ < read_count_; first_read_ = end_read_) {
      while (end_read_ < read_count_ && reads_[end_read_].split == reads_[first_read_].split)
        ++end_read_;
      if (first_read_ == 0) {
        attend_split(kv_head, qkv, folded);
      } else {
        later.clear();
        attend_split(kv_head, qkv, later);
        folded.fold(later);
      }
    }
  }

 private:
  template <class T>
  T* take(int64_t count) {
    T* taken = scratch_ ? reinterpret_cast<T*>(scratch_ + used_) : nullptr;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return taken;
  }

  // `result` must be clear.
  void attend_split(int kv_head, const float* qkv, const PartialAttention& result) {
    for (int q = 0; q < result.queries; ++q) peaks_[q] = splat(kNoPeak);
    for (int i = first_read_, count; i < end_read_; i += count) {
      const TileSegment& segment = tile_.segments[reads_[i].segment];
      if (i == 0 || reads_[i].segment != reads_[i - 1].segment)
        prepare_queries(segment, kv_head, qkv);
      count = pages_of_segment(i, kMostRuns);
      with_constant<kMostRuns>(
          count, [&](auto pages) { score_pages<decltype(pages)::value>(segment, i); });
      for (int page = i; page < i + count; ++page) mask_and_find_peaks(segment, reads_[page]);
    }

    for (int q = 0; q < result.queries; ++q) {
      peaks_[q] = splat(result.peaks[q] = max_lanes(peaks_[q]));
      totals_[q] = Floats{};
    }
    for (int i = first_read_, count; i < end_read_; i += count) {
      count = pages_of_segment(i, kBlockPages);
      weigh_block(tile_.segments[reads_[i].segment], i, count, result.values);
    }
    for (int q = 0; q < result.queries; ++q) result.totals[q] = sum_lanes(totals_[q]);
  }

  int query_position(const TileSegment& segment, int row) const {
    return positions_[segment.first_row + row] - (segment.shifts ? segment.shifts[row] : 0);
  }

  KeyRange visible_keys(const TileSegment& segment, int row) const {
    const int end = query_position(segment, row) - segment.first_position + 1;
    return {layer_.window ? max(0, end - layer_.window) : 0, min(end, segment.length)};
  }

  int first_query(const TileSegment& segment) const {
    return (segment.first_row - tile_.first_row) * group_;
  }

  // Lists the pages in which some row sees a key: by split, and then in the order of the segments.
  void list_pages(int kv_head, SplitRange splits) {
    for (int v = 0; v < tile_.segment_count; ++v) {
      const TileSegment& segment = tile_.segments[v];
      KeyRange any{segment.length, 0};
      for (int row = 0; row < segment.rows; ++row) {
        const KeyRange keys = visible_keys(segment, row);
        any = {min(any.begin, keys.begin), max(any.end, keys.end)};
      }
      const int first =
          max(any.begin, first_page_from(segment, splits.begin)) / kPageSize * kPageSize;
      wanted_[v] = {first, any.begin < any.end ? any.end : 0};
    }
    for (int split = splits.begin; split < splits.end; ++split) {
      float* scores = scores_;
      for (int v = 0; v < tile_.segment_count; ++v) {
        const TileSegment& segment = tile_.segments[v];
        const int end = min(wanted_[v].end, first_page_from(segment, split + 1));
        for (int& key = wanted_[v].begin; key < end; key += kPageSize) {
          reads_[read_count_++] = {keys_of(layer_, segment.pages[key / kPageSize], kv_head),
                                   scores,
                                   v,
                                   split,
                                   key,
                                   min(kPageSize, end - key)};
          scores += segment.rows * group_ * kPageSize;
        }
      }
    }
  }

  // The first key of the segment's first page that belongs to this split or a later one.
  static int first_page_from(const TileSegment& segment, int split) {
    const int64_t key = int64_t(split) * kSplitKeys - segment.first_position;
    return key <= 0 ? 0 : round_up(key < segment.length ? key : segment.length, kPageSize);
  }

  // From `first` on, and up to `most`.
  int pages_of_segment(int first, int most) const {
    int count = 1;
    while (count < min(most, end_read_ - first) &&
           reads_[first + count].segment == reads_[first].segment)
      ++count;
    return count;
  }

  // `index` counts through the keys of this split's pages, their values, and then later keys.
  const char* upcoming(int index) const {
    if (index < end_read_) return reads_[index].keys;
    index -= end_read_ - first_read_;
    if (index < end_read_) return reads_[index].keys + values_offset(layer_);
    return reads_[min(index, read_count_ - 1)].keys;
  }

  void prepare_queries(const TileSegment& segment, int kv_head, const float* qkv) {
    const int64_t stride = layer_.qkv_features;
    qkv += first_head_of(layer_, tile_, kv_head) * dim_;
    for (int row = 0; row < segment.rows; ++row) {
      visible_[row] = visible_keys(segment, row);
      const float* heads = qkv + (segment.first_row + row) * stride;
      const int position = max(0, query_position(segment, row));
      const float* angles = segment.shifts
                                ? angles_at(layer_, position)
                                : angles_of_row(layer_, segment.first_row + row, position);
      for (int h = 0; h < group_; ++h) {
        prepare_head(layer_, heads + h * dim_, layer_.query_norm, angles, layer_.scale,
                     queries_ + (row * group_ + h) * dim_);
      }
    }
  }

  // In FP8, a key's scale goes into its scores, and a value's into its weights.
  void apply_scales(const PageRead& read, int queries, bool of_values) const {
    if (layer_.type != ElementType::kFp8) return;
    const char* scales = read.keys + scales_offset(layer_, of_values);
    for (int key = 0; key < kPageSize; key += kLanes) {
      const Floats scale = load(scales + key * sizeof(float));
      for (int i = key; i < queries * kPageSize; i += kPageSize) {
        store(read.scores + i, load(read.scores + i) * scale);
      }
    }
  }

  template <int Pages>
  void score_pages(const TileSegment& segment, int index) {
    const int queries = segment.rows * group_, passes = ceil_div(queries, kQueryRows);
    const char* next = upcoming(index + Pages);
    MultiPanelLookahead<Pages> lookahead{{next, passes}, upcoming(index + Pages + 1) - next};
    with_type(layer_.type, [&](auto type) {
      for_each_tile<kQueryRows>(queries, [&](auto height, int first) {
        score_tile<decltype(height)::value, decltype(type)::value>(
            queries_ + first * dim_, dim_, reads_ + index, first * kPageSize, lookahead);
      });
    });
  }

  void mask_and_find_peaks(const TileSegment& segment, const PageRead& read) {
    apply_scales(read, segment.rows * group_, false);
    float* scores = read.scores;
    Floats* peak = peaks_ + first_query(segment);
    for (int row = 0, group = group_; row < segment.rows; ++row) {
      const int begin = visible_[row].begin - read.first_key;
      const int end = visible_[row].end - read.first_key;
      const bool masked = begin > 0 || end < kPageSize;
      for (int h = 0; h < group; ++h, ++peak) {
        Floats best = *peak;
        for (int key = 0; key < kPageSize; key += kLanes, scores += kLanes) {
          Floats score = load(scores);
          if (masked) {
            const Ints keys = lane_indices() + key;
            score = ((keys >= begin) & (keys < end)) ? score : splat(-kInfinity);
            store(scores, score);
          }
          best = max(best, score);
        }
        *peak = best;
      }
    }
  }

  void weigh_block(const TileSegment& segment, int index, int count, float* outputs) {
    const PageRead* reads = reads_ + index;
    const int queries = segment.rows * group_, first = first_query(segment);
    for (int q = 0; q < queries; ++q) {
      const Floats peak = peaks_[first + q];
      Floats total = totals_[first + q];
      for (int i = 0; i < count; ++i) {
        float* scores = reads[i].scores + q * kPageSize;
        ROLLOUT_UNROLL
        for (int key = 0; key < kPageSize; key += kLanes) {
          const Floats weight = exp_nonpositive(load(scores + key) - peak);
          store(scores + key, weight);
          total += weight;
        }
      }
      totals_[first + q] = total;
    }

    for (int i = 0; i < count; ++i) apply_scales(reads[i], queries, true);

    // Latents are multiplied in fp32, so a pass covers more bytes than the page has.
    const int widening = layer_.latent ? sizeof(float) / bytes_of(layer_.type) : 1;
    const int next = end_read_ - first_read_ + index + count,
              passes = ceil_div(queries, kQueryRows) * widening;
    Lookahead lookaheads[kBlockPages] = {{upcoming(next), passes},
                                         {upcoming(next + 1), passes},
                                         {upcoming(next + 2), passes},
                                         {upcoming(next + 3), passes}};
    outputs += first * padded_dim_;
    if (layer_.latent) return weigh_latents(reads, count, queries, lookaheads, outputs);
    with_type(layer_.type, [&](auto type) {
      for_each_tile<kQueryRows>(queries, [&](auto height, int q) {
        for (int d = 0; d < padded_dim_; d += kMostRuns * kPageSize) {
          with_constant<kMostRuns>(runs_from(d), [&](auto runs) {
            weigh_tile<decltype(height)::value, decltype(type)::value, decltype(runs)::value>(
                reads, count, q * kPageSize, values_offset(layer_, d), lookaheads,
                outputs + q * padded_dim_ + d, padded_dim_);
          });
        }
      });
    });
  }

  // Latents lie as keys do. A few of their dimensions at a time are laid out as values, and all the
  // queries take them while they are in L1.
  void weigh_latents(const PageRead* reads, int count, int queries, Lookahead* lookaheads,
                     float* outputs) const {
    alignas(kCacheLine) float values[kBlockPages][kMostRuns][kPageSize * kPageSize];
    PageRead unpacked[kBlockPages];
    for (int i = 0; i < count; ++i) {
      unpacked[i] = reads[i];
      unpacked[i].keys = reinterpret_cast<const char*>(values[i]);
    }
    for (int d = 0; d < padded_dim_; d += kMostRuns * kPageSize) {
      with_type(layer_.type, [&](auto type) {
        for (int i = 0; i < count; ++i) {
          for (int run = 0; run < runs_from(d); ++run) {
            unpack_latents<decltype(type)::value>(layer_, reads[i].keys, d + run * kPageSize,
                                                  values[i][run]);
          }
        }
      });
      for_each_tile<kQueryRows>(queries, [&](auto height, int q) {
        with_constant<kMostRuns>(runs_from(d), [&](auto runs) {
          weigh_tile<decltype(height)::value, ElementType::kFloat32, decltype(runs)::value>(
              unpacked, count, q * kPageSize, 0, lookaheads, outputs + q * padded_dim_ + d,
              padded_dim_);
        });
      });
    }
  }

  // The runs of 16 of a value's dimensions that one tile takes.
  int runs_from(int dim) const { return min(kMostRuns, (padded_dim_ - dim) / kPageSize); }

  const AttentionLayer& layer_;
  const RowTile& tile_;
  const int group_;       // the tile's query heads in each row
  const int dim_;         // of a query or a key
  const int padded_dim_;  // of a value
  const int32_t* positions_ = nullptr;

  char* scratch_;
  size_t used_ = 0;
  float* queries_;     // [query of the current segment][dim]
  KeyRange* visible_;  // [row of the current segment]
  KeyRange* wanted_;   // [segment]: the keys whose pages are still to be listed
  float* later_split_;
  Floats* peaks_;   // [query]
  Floats* totals_;  // [query]
  float* scores_;
  PageRead* reads_;
  int read_count_ = 0;
  int first_read_ = 0, end_read_ = 0;  // of the current split
};

size_t attend_scratch_bytes(const AttentionLayer& layer, const RowTile& tile) {
  return TileAttention(layer, tile, nullptr).scratch_bytes();
}

void attend(const AttentionLayer& layer, const RowTile& tile, int kv_head, SplitRange splits,
            const int32_t* positions, const float* qkv, float* partial, char* scratch) {
  TileAttention(layer, tile, scratch).run(kv_head, splits, positions, qkv, partial);
}

}  // namespace
}  // namespace rollout
