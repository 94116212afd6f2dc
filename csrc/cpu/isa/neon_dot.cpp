#define ROLLOUT_LANES 4
#include "cpu/simd/int8_kernels.h"

const rollout::ProductKernels rollout::kNeonDotProducts = kInt8Products;
