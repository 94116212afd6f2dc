// From a bit for each token to the runs that rollout_engine/kernels/masks.py describes.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/buffer.h"

namespace rollout {

inline std::vector<int32_t> mask_runs(Span<uint32_t> bits) {
  std::vector<int32_t> runs;
  uint32_t previous = 0;  // the last bit of the word before
  for (int64_t i = 0; i < bits.size; ++i) {
    for (uint32_t changes = bits[i] ^ (bits[i] << 1 | previous); changes; changes &= changes - 1) {
      runs.push_back(32 * i + __builtin_ctz(changes));
    }
    previous = bits[i] >> 31;
  }
  if (previous) runs.push_back(32 * bits.size);
  return runs;
}

}  // namespace rollout
