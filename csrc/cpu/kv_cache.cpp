#include "cpu/kv_cache.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/check.h"
#include "cpu/mrope.h"

namespace rollout {
namespace {

// Counts from position 0 to the last key that any of the tile's rows could see.
int splits_of(const RowTile& tile, Span<int32_t> positions) {
  int64_t end = 1;
  for (const TileSegment* s = tile.segments; s < tile.segments + tile.segment_count; ++s) {
    for (int row = 0; row < s->rows; ++row) {
      const int64_t position = positions[s->first_row + row] - (s->shifts ? s->shifts[row] : 0);
      end = std::max(end, std::min<int64_t>(position + 1, s->first_position + s->length));
    }
  }
  return ceil_div(end, kSplitKeys);
}

}  // namespace

KvCache::KvCache(Device& device, Grid<uint8_t> storage, ElementType type, const HeadShape& shape,
                 Grid<float> rotary, std::vector<int> ropes)
    : device_(device),
      storage_(storage),
      rotary_(rotary),
      shape_(shape.layer(type, rotary)),
      ropes_(std::move(ropes)),
      context_(rotary.rows),
      page_bytes_(shape.page_bytes(type)),
      page_count_(storage.columns / page_bytes_) {
  if (ropes_.empty()) ropes_.resize(storage.rows);
  require(int64_t(ropes_.size()) == storage.rows, "each layer needs one rotary table");
  for (int table : ropes_) {
    require(table >= 0 && table < rotary.columns / shape_.rotary_dim,
            "a layer's rotary table does not exist");
  }
}

AttentionLayer KvCache::layer(int index) const {
  require(index >= 0 && index < storage_.rows, "the cache has no such layer");
  AttentionLayer layer = shape_;
  layer.pages = reinterpret_cast<char*>(storage_.row(index));
  layer.rotary += ropes_[index] * layer.rotary_dim;
  return layer;
}

void KvCache::plan(Span<int32_t> positions, Span<int32_t> slots, Span<int32_t> pages,
                   Span<Segment> segments, Span<int32_t> shifts) {
  positions_.clear();  // a refused plan leaves nothing to run
  row_angles_.clear();
  require(slots.size == positions.size, "each row needs one position and one slot");
  for (int32_t position : positions) {
    require(position >= 0 && position < context_, "a position lies outside the context");
  }
  for (int32_t slot : slots) {
    require(slot >= 0 && slot / kPageSize < page_count_, "a slot lies outside the cache");
  }
  slots_.assign(slots.begin(), slots.end());
  shifts_.assign(shifts.begin(), shifts.end());
  for (const Segment& segment : segments) check_segment(segment, positions, pages);

  choose_tasks(positions, pages, segments);
  size_t partial_bytes = 0;
  partial_offset_ = 0;
  for (const RowTile& tile : tiles_) {
    partial_offset_ =
        std::max(partial_offset_, device_.kernels().attend_scratch_bytes(shape_, tile));
    partial_bytes = std::max<size_t>(partial_bytes,
                                     device_.kernels().partial_size(shape_, tile) * sizeof(float));
  }
  scratch_bytes_ = partial_offset_ + partial_bytes;
  positions_.assign(positions.begin(), positions.end());
  selected_.resize(positions.size);
  std::iota(selected_.begin(), selected_.end(), 0);
}

void KvCache::plan_mrope(Grid<int32_t> positions, const std::vector<int>& axes) {
  require(positions.rows == planned_rows(), "each planned row needs its M-RoPE positions");
  row_angles_ = mrope_angles(rotary_, shape_.rotary_dim, positions, axes);
}

void KvCache::select_rows(Span<int32_t> rows) {
  require(rows.size > 0 && rows[0] >= 0 && rows[rows.size - 1] < planned_rows() &&
              std::adjacent_find(rows.begin(), rows.end(), std::greater_equal()) == rows.end(),
          "the selected rows must be some of the planned rows, in ascending order");
  selected_.assign(rows.begin(), rows.end());
}

bool KvCache::has_selected_row(const RowTile& tile) const {
  const auto row = std::lower_bound(selected_.begin(), selected_.end(), tile.first_row);
  return row != selected_.end() && *row < tile.first_row + tile.rows;
}

void KvCache::check_segment(const Segment& segment, Span<int32_t> positions,
                            Span<int32_t> pages) const {
  const auto within = [](int64_t first, int64_t count, int64_t size) {
    return first >= 0 && count >= 0 && first + count <= size;
  };
  const int64_t count = ceil_div(segment.length, kPageSize);
  require(segment.rows > 0 && within(segment.first_row, segment.rows, positions.size),
          "a segment's rows lie outside the step");
  require(within(segment.first_position, segment.length, context_),
          "a segment's keys lie outside the context");
  require(within(segment.first_page, count, pages.size), "a segment runs past the list of pages");
  for (int64_t i = 0; i < count; ++i) {
    require(within(pages[segment.first_page + i], 1, page_count_), "a page lies outside the cache");
  }
  if (segment.first_shift < 0) return;
  require(within(segment.first_shift, segment.rows, shifts_.size()),
          "a segment runs past the list of shifts");
  for (int row = 0; row < segment.rows; ++row) {
    const int64_t position = positions[segment.first_row + row];
    require(std::abs(position - shifts_[segment.first_shift + row]) < context_,
            "a shifted position lies outside the context");
  }
}

// Tiles are as tall as they can be, since their rows share the reading of pages. If that leaves
// threads idle, the tiles' splits are spread over them, and only then do the tiles get shorter.
// Last of all, a row's query heads go to several tiles.
void KvCache::choose_tasks(Span<int32_t> positions, Span<int32_t> pages, Span<Segment> segments) {
  constexpr int kTileQueries = 48;  // enough to hide the read of a page behind its arithmetic
  constexpr int kLatentTileQueries = 128;  // each tile also unpacks the page's values
  constexpr int kLeastHeads = 8;
  const int group = shape_.heads / shape_.kv_heads;
  int height = std::max(1, (shape_.latent ? kLatentTileQueries : kTileQueries) / group);
  for (int parts = 1;;) {
    cut_tiles(positions.size, segments, height);
    assign_segments(segments, pages);
    share_heads(parts);
    split_counts_.clear();
    for (const RowTile& tile : tiles_) split_counts_.push_back(splits_of(tile, positions));
    pieces_.clear();
    if (fills_threads(tiles_.size()) || (spread_splits() && fills_threads(pieces_.size()))) return;
    if (height > 1) {
      height = (height + 1) / 2;
    } else if ((parts *= 2) * kLeastHeads > group) {
      return;
    }
  }
}

// Makes `parts` tiles of each, which read the same pages for different query heads.
void KvCache::share_heads(int parts) {
  const int64_t count = tiles_.size();
  tiles_.resize(count * parts);
  for (int64_t index = count * parts - 1; index >= 0; --index) {
    const Part heads = even_part(shape_.heads / shape_.kv_heads, parts, index % parts);
    RowTile& tile = tiles_[index] = tiles_[index / parts];
    tile.first_head = heads.first, tile.heads = heads.count;
  }
}

bool KvCache::fills_threads(int64_t pieces) const {
  const int64_t tasks = pieces * shape_.kv_heads;
  return 8 * tasks >= 7 * round_up(tasks, device_.threads());
}

// Fails if there is nothing to spread, or if the partial results would take too much memory.
bool KvCache::spread_splits() {
  constexpr int64_t kMostFloats = 16 << 20;
  int64_t floats = 0;
  for (int tile = 0; tile < int(tiles_.size()); ++tile) {
    const int64_t size = device_.kernels().partial_size(shape_, tiles_[tile]);
    for (int split = 0; split < split_counts_[tile]; ++split, floats += size) {
      pieces_.push_back({tile, split, floats});
    }
  }
  if (pieces_.size() == tiles_.size() || floats * shape_.kv_heads > kMostFloats) pieces_.clear();
  if (!pieces_.empty()) partials_.resize(floats * shape_.kv_heads);
  return !pieces_.empty();
}

// Rows that share a segment form a cluster, and a cluster is cut into even tiles.
void KvCache::cut_tiles(int rows, Span<Segment> segments, int height) {
  std::vector<int> reach(rows);  // the end of the longest segment that starts at each row
  for (const Segment& s : segments) {
    reach[s.first_row] = std::max(reach[s.first_row], s.first_row + s.rows);
  }
  tiles_.clear();
  for (int begin = 0, end; begin < rows; begin = end) {
    end = begin + 1;
    for (int row = begin; row < end; ++row) end = std::max(end, reach[row]);
    const int64_t size = end - begin, count = ceil_div(size, height);
    for (int64_t i = 0; i < count; ++i) {
      const Part part = even_part(size, count, i);
      tiles_.push_back({nullptr, 0, int(begin + part.first), int(part.count)});
    }
  }
}

void KvCache::assign_segments(Span<Segment> segments, Span<int32_t> pages) {
  // `pages` is the whole page table, of which a step may read little.
  std::vector<size_t> first_pages;
  pages_.clear();
  for (const Segment& s : segments) {
    first_pages.push_back(pages_.size());
    const int32_t* first = pages.data + s.first_page;
    pages_.insert(pages_.end(), first, first + ceil_div(s.length, kPageSize));
  }

  std::vector<int> tile_of;
  for (size_t t = 0; t < tiles_.size(); ++t) tile_of.insert(tile_of.end(), tiles_[t].rows, t);
  const auto for_each_overlap = [&](auto function) {
    for (const Segment& s : segments) {
      for (int t = tile_of[s.first_row]; t <= tile_of[s.first_row + s.rows - 1]; ++t) {
        function(s, tiles_[t]);
      }
    }
  };

  size_t total = 0;
  for_each_overlap([&](const Segment&, RowTile& tile) { ++tile.segment_count, ++total; });
  tile_segments_.resize(total);
  const TileSegment* next = tile_segments_.data();
  for (RowTile& tile : tiles_) {
    tile.segments = next;
    next += tile.segment_count;
    tile.segment_count = 0;
  }
  for_each_overlap([&](const Segment& s, RowTile& tile) {
    const int begin = std::max(s.first_row, tile.first_row);
    const int end = std::min(s.first_row + s.rows, tile.first_row + tile.rows);
    const int32_t* shifts =
        s.first_shift < 0 ? nullptr : &shifts_[s.first_shift + begin - s.first_row];
    tile_segments_[tile.segments - tile_segments_.data() + tile.segment_count++] = {
        pages_.data() + first_pages[&s - segments.data],
        shifts,
        s.first_position,
        s.length,
        begin,
        end - begin};
  });
}

void KvCache::attend(Team& team, AttentionLayer layer, Grid<float> qkv, bool selected_only,
                     float* y) {
  const KernelTable& kernels = device_.kernels();
  if (!row_angles_.empty()) layer.row_angles = &row_angles_[layer.rotary - rotary_.data];
  const auto skips = [&](int tile) { return selected_only && !has_selected_row(tiles_[tile]); };
  // Tasks go head by head, so a thread reads the keys that it wrote and has just read.
  const int64_t tiles = tiles_.size();
  team.for_each(tiles * shape_.kv_heads, [&](int64_t task) {
    const RowTile& tile = tiles_[task % tiles];
    if (tile.first_head > 0) return;  // another tile stores these rows
    for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      kernels.store_kv(layer, qkv.row(row), task / tiles, row, positions_[row], slots_[row]);
    }
  });
  if (pieces_.empty()) {
    return team.for_each_with_scratch(tiles * shape_.kv_heads, [&](int64_t task, char* scratch) {
      const int tile = task % tiles, head = task / tiles;
      if (skips(tile)) return;
      float* partial = reinterpret_cast<float*>(scratch + partial_offset_);
      kernels.attend(layer, tiles_[tile], head, {0, split_counts_[tile]}, positions_.data(),
                     qkv.data, partial, scratch);
      kernels.fold_partials(layer, tiles_[tile], head, partial, 1, y);
    });
  }
  const int64_t pieces = pieces_.size(), head_floats = partials_.size() / shape_.kv_heads;
  team.for_each_with_scratch(pieces * shape_.kv_heads, [&](int64_t task, char* scratch) {
    const Piece& piece = pieces_[task % pieces];
    const int head = task / pieces;
    if (skips(piece.tile)) return;
    kernels.attend(layer, tiles_[piece.tile], head, {piece.split, piece.split + 1},
                   positions_.data(), qkv.data, &partials_[head * head_floats + piece.partial],
                   scratch);
  });
  team.for_each(tiles * shape_.kv_heads, [&](int64_t task) {
    const int tile = task % tiles, head = task / tiles;
    if (skips(tile)) return;
    const auto piece = std::partition_point(pieces_.begin(), pieces_.end(),
                                            [&](const Piece& p) { return p.tile < tile; });
    float* first = &partials_[head * head_floats + piece->partial];
    kernels.fold_partials(layer, tiles_[tile], head, first, split_counts_[tile], y);
  });
}

void KvCache::copy_pages(Grid<int32_t> copies) {
  require(copies.columns == 2, "a copy is a source page and a target page");
  for (int32_t page : Span<int32_t>{copies.data, 2 * copies.rows}) {
    require(page >= 0 && page < page_count_, "a page lies outside the cache");
  }
  device_.team().run(0, [&](Team& team) {
    team.for_each(storage_.rows, [&](int64_t layer) {
      uint8_t* pages = storage_.row(layer);
      for (int64_t i = 0; i < copies.rows; ++i) {
        std::memmove(pages + copies.row(i)[1] * page_bytes_, pages + copies.row(i)[0] * page_bytes_,
                     page_bytes_);
      }
    });
  });
}

void KvCache::move_keys(Grid<int32_t> moves) {
  require(moves.columns == 3, "a move is a source slot, a target slot and a distance");
  for (int64_t i = 0; i < moves.rows; ++i) {
    const int32_t* move = moves.row(i);
    for (int32_t slot : {move[0], move[1]}) {
      require(slot >= 0 && slot / kPageSize < page_count_, "a slot lies outside the cache");
    }
    require(move[2] >= 0 && move[2] < context_, "a distance lies outside the context");
  }
  device_.team().run(0, [&](Team& team) {
    team.for_each(storage_.rows * shape_.kv_heads, [&](int64_t task) {
      const AttentionLayer shape = layer(task / shape_.kv_heads);
      for (int64_t i = 0; i < moves.rows; ++i) {
        const int32_t* move = moves.row(i);
        device_.kernels().move_kv(shape, task % shape_.kv_heads, move[0], move[1], move[2]);
      }
    });
  });
}

}  // namespace rollout
