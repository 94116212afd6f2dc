// Counts what followed each recent run of tokens, and drafts the likeliest continuation.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace rollout {

using std::size_t;

// Suffixes are known by their hashes alone. A collision can spoil a draft, and never a result.
class SuffixIndex {
 public:
  static constexpr std::array<int, 6> kLengths = {1, 2, 3, 4, 6, 12};
  static constexpr int kLongest = kLengths.back();

  // Counts the tokens from `first` on. The earlier ones are only their context.
  void add(const std::vector<int32_t>& tokens, size_t first);

  // Up to `limit` tokens after `context`, each with its chance given those before it. It ends
  // before their product falls under `floor`.
  std::pair<std::vector<int32_t>, std::vector<float>> draft(std::vector<int32_t> context, int limit,
                                                            float floor) const;

 private:
  struct Suffix {
    uint32_t total, kinds;  // of the tokens that followed it
    int32_t best;
    uint32_t best_count;
  };

  // Open addressing. A key of 0 marks a free place.
  template <class Value>
  class Table {
   public:
    Value& operator[](uint64_t key);
    Value find(uint64_t key) const { return entries_[place(key)].second; }  // zeros if absent

   private:
    size_t place(uint64_t key) const;
    std::vector<std::pair<uint64_t, Value>> entries_{64};
    size_t size_ = 0;
  };

  using Keys = std::array<uint64_t, kLengths.size()>;
  static int suffix_keys(const std::vector<int32_t>& tokens, size_t end, Keys& keys);
  std::pair<int32_t, float> predict(const std::vector<int32_t>& context) const;

  Table<Suffix> suffixes_;
  Table<uint32_t> successors_;
};

}  // namespace rollout
