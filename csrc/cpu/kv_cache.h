// The paged KV cache, and the plan of which rows write and read which pages in the current step.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/device.h"
#include "cpu/head_shape.h"
#include "segment.h"

namespace rollout {

class KvCache {
 public:
  // `storage` has a row of pages for each layer. `rotary` has a row for each position, with tables
  // side by side, and `ropes` says which of them each layer uses. It may be empty for the first.
  KvCache(Device& device, Grid<uint8_t> storage, ElementType type, const HeadShape& shape,
          Grid<float> rotary, std::vector<int> ropes);

  // Checks every index and cuts the rows into tiles, once for all layers.
  void plan(Span<int32_t> positions, Span<int32_t> slots, Span<int32_t> pages,
            Span<Segment> segments, Span<int32_t> shifts);
  // Until the next plan, rotates the rows to these positions instead (see mrope_angles).
  void plan_mrope(Grid<int32_t> positions, const std::vector<int>& axes);
  // Narrows the planned rows to those whose last hidden states are wanted, in ascending order.
  void select_rows(Span<int32_t> rows);
  // Each row of `copies` is (source page, target page).
  void copy_pages(Grid<int32_t> copies);
  // Each row of `moves` is (source slot, target slot, distance to rotate the key by).
  void move_keys(Grid<int32_t> moves);

  AttentionLayer layer(int index) const;
  const Device& device() const { return device_; }
  int64_t planned_rows() const { return positions_.size(); }
  const std::vector<int32_t>& selected_rows() const { return selected_; }
  size_t scratch_bytes() const { return scratch_bytes_; }

  // Stores the rows' keys and values, then attends. With `selected_only`, the other rows of `y`
  // may be left as they are.
  void attend(Team& team, AttentionLayer layer, Grid<float> qkv, bool selected_only, float* y);

 private:
  void check_segment(const Segment& segment, Span<int32_t> positions, Span<int32_t> pages) const;
  void cut_tiles(int rows, Span<Segment> segments, int height);
  void assign_segments(Span<Segment> segments, Span<int32_t> pages);
  void share_heads(int parts);
  void choose_tasks(Span<int32_t> positions, Span<int32_t> pages, Span<Segment> segments);
  bool has_selected_row(const RowTile& tile) const;
  bool spread_splits();
  bool fills_threads(int64_t pieces) const;

  Device& device_;
  Grid<uint8_t> storage_;
  Grid<float> rotary_;
  AttentionLayer shape_;
  std::vector<int> ropes_;
  int64_t context_;
  int64_t page_bytes_, page_count_;

  std::vector<int32_t> positions_, slots_, pages_, shifts_, selected_;
  std::vector<float> row_angles_;  // empty unless M-RoPE has been planned
  std::vector<RowTile> tiles_;
  std::vector<TileSegment> tile_segments_;
  size_t scratch_bytes_ = 0, partial_offset_ = 0;

  // When there are too few tiles for the threads, each of their splits is a task of its own.
  struct Piece {
    int tile, split;
    int64_t partial;  // where its result starts among those of one KV head
  };
  std::vector<int> split_counts_;  // of each tile
  std::vector<Piece> pieces_;      // by tile, and empty if tiles are taken whole
  std::vector<float> partials_;    // [KV head][the results of its pieces]
};

}  // namespace rollout
