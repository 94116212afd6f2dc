#include "attention_plan.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cpu/check.h"

namespace rollout {
namespace {

constexpr int kPage = 16, kSplit = 256, kNoShift = -1, kNoSlot = -1;
constexpr int kCountWords = 2, kTileWords = sizeof(AttentionTile) / sizeof(int32_t);
// Longer runs of rows are a prefill, which has tiles enough without spreading its keys.
constexpr int kMostRowsToSpread = 64;

using Tiles = std::vector<AttentionTile>;

// A span to read. Its first `lead` splits go to one tile, and each later split gets its own.
struct Read {
  AttentionTile span;
  bool can_cut, after_prefix;
  int lead = 0;
  bool wide = false;
};

int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
int end_row(const AttentionTile& tile) { return tile.first_row + tile.rows; }
int splits(const AttentionTile& t) { return divide_up(t.end_key, kSplit) - t.first_key / kSplit; }

// A prefix is whole pages from position 0, where each row goes on in exactly one other span.
std::vector<int32_t> find_prefixes(const Tiles& spans, int rows) {
  std::vector<int32_t> head_of_row(rows, -1), continued(rows), prefix_of(spans.size(), -1);
  for (size_t i = 0; i < spans.size(); ++i) {
    const AttentionTile& s = spans[i];
    if (s.shifts == kNoShift && s.first_key == 0 && s.end_key % kPage == 0) {
      std::fill_n(&head_of_row[s.first_row], s.rows, i);
    }
  }
  std::vector<int32_t> continued_rows(spans.size());
  for (size_t i = 0; i < spans.size(); ++i) {
    const AttentionTile& s = spans[i];
    const int head = head_of_row[s.first_row];
    if (s.shifts != kNoShift || head < 0 || spans[head].end_key != s.first_key ||
        end_row(s) > end_row(spans[head])) {
      continue;
    }
    prefix_of[i] = head;
    continued_rows[head] += s.rows;
    for (int row = s.first_row; row < end_row(s); ++row) ++continued[row];
  }
  for (int row = 0; row < rows; ++row) {
    if (head_of_row[row] >= 0 && continued[row] != 1) continued_rows[head_of_row[row]] = -1;
  }
  for (int32_t& head : prefix_of) {
    if (head >= 0 && continued_rows[head] != spans[head].rows) head = -1;
  }
  return prefix_of;
}

// Picks the prefixes that save the most reading for each partial result, and takes those results
// from `spare`.
std::vector<bool> prefixes_to_share(const Spans& spans, const std::vector<Read>& own,
                                    int64_t& spare) {
  const size_t count = spans.prefixes.size();
  std::vector<int64_t> saved(count), cost(count);
  std::vector<bool> shared(count, true);
  for (size_t i = 0; i < own.size(); ++i) {
    const int prefix = spans.prefix_of[i];
    if (prefix < 0) continue;
    saved[prefix] += spans.prefixes[prefix].end_key;
    cost[prefix] += int64_t(own[i].span.rows) * splits(own[i].span);
    if (!own[i].can_cut) shared[prefix] = false;
  }
  std::vector<int> order;
  int64_t total = 0;
  for (size_t i = 0; i < count; ++i) {
    saved[i] -= spans.prefixes[i].end_key;  // it is still read once
    cost[i] -= int64_t(spans.prefixes[i].rows) * (spans.prefixes[i].end_key / kSplit);
    shared[i] = shared[i] && saved[i] > 0;
    if (shared[i]) order.push_back(i), total += cost[i];
  }
  if (total > spare) {
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
      return double(saved[a]) / cost[a] > double(saved[b]) / cost[b];
    });
  }
  const int64_t available = spare;
  int64_t wanted = 0;
  for (int i : order) {
    shared[i] = (wanted += cost[i]) <= available;
    if (shared[i]) spare -= cost[i];
  }
  return shared;
}

// The shared prefixes, and then each sequence's own keys.
std::vector<Read> list_reads(Spans spans, int rows, int64_t& spare) {
  std::vector<int32_t> spans_of_row(rows);
  for (const AttentionTile& s : spans.own) {
    for (int row = s.first_row; row < end_row(s); ++row) ++spans_of_row[row];
  }
  std::vector<Read> own;
  own.reserve(spans.own.size());
  for (AttentionTile s : spans.own) {
    s.origin = s.first_key;
    s.first_key = 0, s.end_key -= s.origin, s.own_start -= s.origin;
    // A row with several spans folds each of them whole, in any batch.
    const int32_t* first = &spans_of_row[s.first_row];
    const bool can_cut =
        s.rows <= kMostRowsToSpread && *std::max_element(first, first + s.rows) < 2;
    own.push_back({s, can_cut, false});
  }
  // A prefix's whole splits are read once for all its rows. Each reads the remainder with its own.
  for (AttentionTile& prefix : spans.prefixes) prefix.end_key -= prefix.end_key % kSplit;
  const std::vector<bool> shared = prefixes_to_share(spans, own, spare);
  std::vector<Read> reads;
  reads.reserve(own.size() + shared.size());
  for (size_t i = 0; i < shared.size(); ++i) {
    if (shared[i]) reads.push_back({spans.prefixes[i], true, false});
  }
  for (size_t i = 0; i < own.size(); ++i) {
    const int prefix = spans.prefix_of[i];
    own[i].after_prefix = prefix >= 0 && shared[prefix];
    if (own[i].after_prefix) own[i].span.first_key = spans.prefixes[prefix].end_key;
    reads.push_back(own[i]);
  }
  return reads;
}

// No tile should take over half of a program's share, unless partial results run short.
void choose_leads(std::vector<Read>& reads, const TileSizes& sizes, int64_t spare) {
  int64_t work = 0;
  for (const Read& r : reads) work += splits(r.span) * divide_up(r.span.rows, sizes.narrow_rows);
  const auto partials_beyond = [&](int64_t lead) {
    int64_t partials = 0;
    for (const Read& r : reads) {
      if (r.can_cut && !r.after_prefix) {
        partials += r.span.rows * std::max<int64_t>(splits(r.span) - lead, 0);
      }
    }
    return partials;
  };
  int64_t lead = std::max<int64_t>(work / (2 * int64_t(sizes.at_once)), 1);
  while (partials_beyond(lead) > spare) lead += divide_up(lead, 2);
  for (Read& r : reads) {
    const int64_t all = splits(r.span);
    r.lead = r.after_prefix ? 1 : r.can_cut ? std::min(all, lead) : all;
  }
}

// A shared prefix with many rows is as much work as a prefill, so it takes wide tiles too.
void choose_wide(std::vector<Read>& reads, const TileSizes& sizes, int padded_rows) {
  int64_t rows = 0;
  for (Read& r : reads) {
    r.wide = r.span.rows > kMostRowsToSpread && r.span.shifts == kNoShift;
    if (r.wide) rows += r.span.rows;
  }
  // Spans may overlap, and a graph knows from its rows alone whether to launch wide tiles.
  if (sizes.wide_from < 0 || std::min<int64_t>(rows, padded_rows) < sizes.wide_from) {
    for (Read& r : reads) r.wide = false;
  }
}

// The tiles, in the order in which each row folds them.
Tiles cut(const std::vector<Read>& reads, const TileSizes& sizes, std::vector<char>& wide) {
  const auto height_of = [&](const Read& r) {
    return r.wide ? sizes.wide_rows : sizes.narrow_rows;
  };
  size_t count = 0;
  for (const Read& r : reads) {
    count += divide_up(r.span.rows, height_of(r)) * (splits(r.span) - r.lead + 1);
  }
  Tiles tiles;
  tiles.reserve(count), wide.reserve(count);
  for (const Read& r : reads) {
    const int height = height_of(r);
    for (int split = r.lead, last = splits(r.span); split <= last; ++split) {
      AttentionTile tile = r.span;
      const int end = r.span.first_key + split * kSplit;
      if (split > r.lead) tile.first_key = end - kSplit;
      tile.end_key = std::min(tile.end_key, end);
      for (int skipped = 0; skipped < r.span.rows; skipped += height) {
        tile.first_row = r.span.first_row + skipped;
        tile.rows = std::min(r.span.rows - skipped, height);
        if (r.span.shifts != kNoShift) tile.shifts = r.span.shifts + skipped;
        tiles.push_back(tile), wide.push_back(r.wide);
      }
    }
  }
  return tiles;
}

// Fills in the rows, and what the tiles know of them. Returns where each row of each tile puts its
// partial result. A row's results lie together, in the order in which they are folded.
std::vector<int32_t> link_rows(Tiles& tiles, const AttentionStep& step, Span<AttentionRow> table) {
  std::vector<int32_t> counts(table.size);
  for (const AttentionTile& tile : tiles) {
    for (int row = tile.first_row; row < end_row(tile); ++row) ++counts[row];
  }
  int total = 0;
  for (int row = 0; row < table.size; total += counts[row++]) {
    const bool real = row < step.positions.size;
    table[row] = {real ? step.positions[row] : 0, real ? step.slots[row] : kNoSlot, total, total};
  }
  std::vector<int32_t> partials(total);
  int next = 0;
  for (AttentionTile& tile : tiles) {
    int earliest = INT32_MAX, latest = INT32_MIN;
    tile.partials = next, tile.whole = true;
    for (int i = 0; i < tile.rows; ++i) {
      AttentionRow& row = table[tile.first_row + i];
      const int position = row.position - (tile.shifts < 0 ? 0 : step.shifts[tile.shifts + i]);
      earliest = std::min(earliest, position), latest = std::max(latest, position);
      row.shifted |= tile.shifts != kNoShift;
      tile.whole &= counts[tile.first_row + i] == 1;
      partials[next++] = row.end_partial++;
    }
    for (int row = tile.first_row; row < end_row(tile); ++row) table[row].whole = tile.whole;
    tile.earliest = earliest - tile.origin, tile.latest = latest - tile.origin;
    tile.end_key = std::min(tile.end_key, tile.latest + 1);
  }
  return partials;
}

// The narrow tiles and then the wide ones, each longest first. Programs start in this order, so the
// short tiles fill the gaps that the long ones leave.
std::vector<uint32_t> launch_order(const Tiles& tiles, const std::vector<char>& wide) {
  // Most tiles of a decode step are narrow and one split long, so only the others are sorted.
  const auto key_of = [](uint64_t is_wide, int64_t keys) {
    return is_wide << 63 | uint64_t((1 << 30) - keys) << 32;
  };
  const uint64_t usual = key_of(false, kSplit);
  std::vector<uint64_t> others;
  std::vector<uint32_t> order;
  order.reserve(tiles.size());
  for (uint32_t i = 0; i < tiles.size(); ++i) {
    const uint64_t key = key_of(wide[i], tiles[i].end_key - tiles[i].first_key);
    key == usual ? order.push_back(i) : others.push_back(key | i);
  }
  std::sort(others.begin(), others.end());
  const auto middle = std::lower_bound(others.begin(), others.end(), usual);
  order.insert(order.begin(), others.begin(), middle);  // the low half of a key is its index
  order.insert(order.end(), middle, others.end());
  return order;
}

}  // namespace

Spans join_prefixes(Span<Segment> segments, int rows) {
  Tiles all;
  all.reserve(segments.size);
  for (const Segment& s : segments) {
    if (s.length <= 0 || s.rows <= 0) continue;
    require(s.first_row >= 0 && int64_t(s.first_row) + s.rows <= rows && s.first_position >= 0,
            "a segment lies outside the step");
    AttentionTile span{s.first_row, s.rows};
    span.first_key = span.own_start = s.first_position;
    span.end_key = s.first_position + s.length;
    span.prefix_pages = span.own_pages = s.first_page;
    span.shifts = std::max(s.first_shift, kNoShift);
    all.push_back(span);
  }
  const std::vector<int32_t> prefix_of = find_prefixes(all, rows);
  Spans spans;
  std::vector<int32_t> number(all.size(), -1);  // among the prefixes
  for (int32_t prefix : prefix_of) {
    if (prefix >= 0) number[prefix] = 0;
  }
  for (size_t i = 0; i < all.size(); ++i) {
    if (number[i] == 0) number[i] = spans.prefixes.size(), spans.prefixes.push_back(all[i]);
  }
  spans.own.reserve(all.size()), spans.prefix_of.reserve(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (number[i] >= 0) continue;
    const int prefix = prefix_of[i];
    if (prefix >= 0) all[i].prefix_pages = all[prefix].own_pages, all[i].first_key = 0;
    spans.own.push_back(all[i]);
    spans.prefix_of.push_back(prefix < 0 ? -1 : number[prefix]);
  }
  return spans;
}

std::vector<int32_t> plan_attention(const AttentionStep& step, const TileSizes& sizes, int capacity,
                                    Span<AttentionRow> table) {
  const int rows = step.positions.size;
  require(step.slots.size == rows && table.size >= rows, "each row needs a position and a slot");
  require(sizes.narrow_rows > 0 && sizes.wide_rows > 0 && sizes.at_once > 0, "a tile is empty");
  for (const Segment& s : step.segments) {
    require(s.first_shift < 0 || int64_t(s.first_shift) + s.rows <= step.shifts.size,
            "a segment runs past the list of shifts");
  }
  Spans spans = join_prefixes(step.segments, rows);
  int64_t spare = capacity;
  for (const AttentionTile& span : spans.own) spare -= span.rows;
  if (spare < 0) {
    throw std::invalid_argument("a step's rows may read at most " + std::to_string(capacity) +
                                " segments in all");
  }
  std::vector<Read> reads = list_reads(std::move(spans), rows, spare);
  choose_leads(reads, sizes, spare);
  choose_wide(reads, sizes, table.size);
  std::vector<char> wide;
  Tiles tiles = cut(reads, sizes, wide);
  const std::vector<int32_t> partials = link_rows(tiles, step, table);

  const int wide_count = std::count(wide.begin(), wide.end(), true);
  const int shifts_at = kCountWords + tiles.size() * kTileWords;
  const int partials_at = shifts_at + step.shifts.size;
  std::vector<int32_t> work(partials_at + partials.size());
  work[0] = tiles.size() - wide_count, work[1] = wide_count;
  int32_t* out = work.data() + kCountWords;
  for (uint32_t index : launch_order(tiles, wide)) {
    AttentionTile tile = tiles[index];
    if (tile.shifts != kNoShift) tile.shifts += shifts_at;
    tile.partials += partials_at;
    std::memcpy(out, &tile, sizeof tile);
    out += kTileWords;
  }
  std::copy(partials.begin(), partials.end(),
            std::copy(step.shifts.begin(), step.shifts.end(), out));
  return work;
}

}  // namespace rollout
