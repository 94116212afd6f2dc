#include "suffix_index.h"

namespace rollout {
namespace {

// How many sightings of a suffix each kind of successor sends back to the next shorter suffix.
constexpr float kEscape = 3;

uint64_t mix(uint64_t key, int32_t token) {
  key = (key ^ uint32_t(token)) * 0x9E3779B97F4A7C15;
  key = (key ^ key >> 32) * 0xD6E8FEB86659FD93;
  return (key ^ key >> 32) | uint64_t(1) << 63;
}

}  // namespace

template <class Value>
size_t SuffixIndex::Table<Value>::place(uint64_t key) const {
  const size_t mask = entries_.size() - 1;
  size_t at = key & mask;
  while (entries_[at].first && entries_[at].first != key) at = (at + 1) & mask;
  return at;
}

template <class Value>
Value& SuffixIndex::Table<Value>::operator[](uint64_t key) {
  if (4 * size_ >= 3 * entries_.size()) {
    const auto old = std::exchange(entries_, decltype(entries_)(2 * entries_.size()));
    for (const auto& entry : old) {
      if (entry.first) entries_[place(entry.first)] = entry;
    }
  }
  auto& entry = entries_[place(key)];
  size_ += !entry.first;
  entry.first = key;
  return entry.second;
}

// Of the suffixes that end before `end`, shortest first. Returns how many there are.
int SuffixIndex::suffix_keys(const std::vector<int32_t>& tokens, size_t end, Keys& keys) {
  uint64_t key = 1;
  int count = 0;
  for (int length = 1; length <= kLongest && size_t(length) <= end; ++length) {
    key = mix(key, tokens[end - length]);
    if (length == kLengths[count]) keys[count++] = key;
  }
  return count;
}

void SuffixIndex::add(const std::vector<int32_t>& tokens, size_t first) {
  Keys keys;
  for (size_t at = first; at < tokens.size(); ++at) {
    for (int i = 0, lengths = suffix_keys(tokens, at, keys); i < lengths; ++i) {
      const uint32_t count = ++successors_[mix(keys[i], tokens[at])];
      Suffix& suffix = suffixes_[keys[i]];
      ++suffix.total;
      suffix.kinds += count == 1;
      if (count >= suffix.best_count) suffix.best = tokens[at], suffix.best_count = count;
    }
  }
}

// Each suffix puts its commonest successor forward. Witten-Bell interpolation picks among them.
std::pair<int32_t, float> SuffixIndex::predict(const std::vector<int32_t>& context) const {
  Keys keys;
  std::array<Suffix, kLengths.size()> seen;
  const int lengths = suffix_keys(context, context.size(), keys);
  int matched = 0;
  while (matched < lengths && (seen[matched] = suffixes_.find(keys[matched])).total) ++matched;

  std::pair<int32_t, float> best{0, 0};
  for (int candidate = 0; candidate < matched; ++candidate) {
    const int32_t token = seen[candidate].best;
    if (candidate && token == seen[candidate - 1].best) continue;
    float chance = 0;
    for (int i = 0; i < matched; ++i) {
      const float escape = kEscape * seen[i].kinds;
      chance = (successors_.find(mix(keys[i], token)) + escape * chance) / (seen[i].total + escape);
    }
    if (chance >= best.second) best = {token, chance};
  }
  return best;
}

std::pair<std::vector<int32_t>, std::vector<float>> SuffixIndex::draft(std::vector<int32_t> context,
                                                                       int limit,
                                                                       float floor) const {
  std::pair<std::vector<int32_t>, std::vector<float>> result;
  for (float running = 1; limit > 0; --limit) {
    const auto [token, chance] = predict(context);
    if (chance == 0 || (running *= chance) < floor) break;
    context.push_back(token);
    result.first.push_back(token);
    result.second.push_back(chance);
  }
  return result;
}

}  // namespace rollout
