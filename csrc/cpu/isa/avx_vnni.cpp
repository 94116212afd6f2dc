#define ROLLOUT_LANES 8
#include "cpu/simd/int8_kernels.h"

const rollout::ProductKernels rollout::kAvxVnniProducts = kInt8Products;
