#define ROLLOUT_LANES 16
#include "cpu/simd/int8_kernels.h"

const rollout::ProductKernels rollout::kAvx512VnniProducts = kInt8Products;
