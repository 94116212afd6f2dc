// The shapes of AMX's eight tile registers, in the layout that `ldtilecfg` reads.
#pragma once

#include <cstdint>

namespace rollout {
namespace {
namespace amx {

constexpr int kTiles = 8, kTileRows = 16, kRowBytes = 64;

// A tile that is not in use has no rows and no bytes.
struct alignas(64) Config {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(Config) == 64);

}  // namespace amx
}  // namespace
}  // namespace rollout
