// AMX's instructions. GCC's intrinsics do not tell the optimiser which memory they read and write.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/simd/amx_config.h"

namespace rollout {
namespace {
namespace amx {

// Linux stops a process that uses the tiles without asking, since they enlarge its signal frames.
inline bool ask_permission() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

inline void configure(const Config& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }

inline void release() { asm volatile("tilerelease"); }

template <int Tile>
inline void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
inline void load(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
inline void store(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int Inputs, int Weights>
inline void add_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

}  // namespace amx
}  // namespace
}  // namespace rollout
