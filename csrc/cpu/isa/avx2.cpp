#define ROLLOUT_LANES 8
#include "cpu/simd/kernels.h"

const rollout::KernelTable rollout::kAvx2Kernels = make_table("avx2");
