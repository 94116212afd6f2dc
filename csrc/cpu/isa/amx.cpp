#define ROLLOUT_LANES 16
#include "cpu/simd/amx_product.h"
#include "cpu/simd/bfloat16_pairs.h"

const rollout::ProductKernels rollout::kAmxProducts = {
    pack_pairs,          embed_pairs, paired_operand_size, pair_operand,
    amx_panels_per_task, matmul_amx,  amx::ask_permission};
