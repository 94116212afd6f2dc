// AVX-512, with FP8 products in bfloat16. AMD's processors make those at twice the rate of fp32.
#define ROLLOUT_LANES 16
#define ROLLOUT_BFLOAT16_PRODUCTS
#include "cpu/simd/kernels.h"

const rollout::KernelTable rollout::kZen4Kernels = make_table("zen4");
