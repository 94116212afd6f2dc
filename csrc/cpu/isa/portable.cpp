#define ROLLOUT_LANES 4
#include "cpu/simd/kernels.h"

const rollout::KernelTable rollout::kPortableKernels = make_table("portable");
