#define ROLLOUT_LANES 16
#include "cpu/simd/kernels.h"

const rollout::KernelTable rollout::kAvx512Kernels = make_table("avx512");
