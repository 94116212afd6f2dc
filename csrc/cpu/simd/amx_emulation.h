// amx_instructions.h in plain code, as Intel's manual defines them, for the tests' emulated build.
// It aborts wherever the processor would fault.
#pragma once

#include <atomic>
#include <cstdlib>

#include "cpu/simd/amx_config.h"
#include "cpu/simd/bfloat16_row.h"

namespace rollout {
namespace {
namespace amx {

struct Register {
  int rows, row_bytes;
  Floats data[kTileRows];
};

std::atomic<bool> permitted;
thread_local Register registers[kTiles];

inline void fault_unless(bool valid) {
  if (!valid) std::abort();
}

inline Register& in_use(int tile) {
  fault_unless(permitted && registers[tile].rows > 0);
  return registers[tile];
}

inline bool ask_permission() { return permitted = true; }

inline void configure(const Config& config) {
  fault_unless(config.palette == 1);
  for (int tile = 0; tile < kTiles; ++tile) {
    const int rows = config.rows[tile], row_bytes = config.row_bytes[tile];
    fault_unless(rows <= kTileRows && row_bytes <= kRowBytes && !rows == !row_bytes);
    registers[tile] = {rows, row_bytes, {}};
  }
}

inline void release() { configure({}); }

template <int Tile>
void clear() {
  for (Floats& row : in_use(Tile).data) row = Floats{};
}

template <int Tile>
void load(const void* rows, int64_t stride) {
  Register& tile = in_use(Tile);
  for (int r = 0; r < tile.rows; ++r) {
    memcpy(&tile.data[r], static_cast<const char*>(rows) + r * stride, tile.row_bytes);
  }
}

template <int Tile>
void store(void* rows, int64_t stride) {
  const Register& tile = in_use(Tile);
  for (int r = 0; r < tile.rows; ++r) {
    memcpy(static_cast<char*>(rows) + r * stride, &tile.data[r], tile.row_bytes);
  }
}

// The first and the second halves of the pairs are summed apart, each from zero.
template <int Sums, int Inputs, int Weights>
void add_products() {
  static_assert(Sums != Inputs && Sums != Weights && Inputs != Weights);
  Register &sums = in_use(Sums), &inputs = in_use(Inputs), &weights = in_use(Weights);
  fault_unless(sums.rows == inputs.rows && sums.row_bytes == weights.row_bytes &&
               inputs.row_bytes == 4 * weights.rows);
  for (int r = 0; r < sums.rows; ++r) {
    Floats firsts{}, seconds{};
    for (int k = 0; k < weights.rows; ++k) {
      const Floats pair = Floats(Ints{} + Ints(inputs.data[r])[k]);
      firsts = fma(first_of_pairs(pair), first_of_pairs(weights.data[k]), firsts);
      seconds = fma(second_of_pairs(pair), second_of_pairs(weights.data[k]), seconds);
    }
    sums.data[r] += firsts + seconds;
  }
}

}  // namespace amx
}  // namespace
}  // namespace rollout
