#define ROLLOUT_LANES 16
#include "cpu/simd/bfloat16_pairs.h"
#include "cpu/simd/unscaled_product.h"

const rollout::ProductKernels rollout::kAvx512Bf16Products = {
    pack_pairs,   embed_pairs,     paired_operand_size,
    pair_operand, panels_per_task, multiply_unscaled<Bfloat16Row>};
