// Four lanes in the baseline instruction set of any processor, which is NEON on 64-bit Arm.
#define ROLLOUT_LANES 4
#include "cpu/simd/kernels.h"

const rollout::KernelTable rollout::kPortableKernels = make_table("portable");
