// The whole template. A file under isa/ sets ROLLOUT_LANES, includes this and names the result.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/attention.h"
#include "cpu/simd/attention_backward.h"
#include "cpu/simd/backward.h"
#include "cpu/simd/delta_rule.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/int8_kernels.h"
#include "cpu/simd/logits.h"
#include "cpu/simd/lora.h"
#include "cpu/simd/matmul.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/pack.h"

namespace rollout {
namespace {

constexpr KernelTable make_table(const char* name) {
  return {name,
          kLanes,
          {pack, embed, operand_size, quantise_fp8_operand, panels_per_task, matmul},
          kInt8Products,
          {pack, embed, operand_size, round_operand, panels_per_task, matmul},
          rms_norm,
          add_rms_norm,
          sigmoid_gate,
          pack_strips,
          lora_shrink,
          lora_expand,
          quantise,
          dequantise,
          store_kv,
          move_kv,
          attend_scratch_bytes,
          partial_size,
          attend,
          fold_partials,
          delta_scratch_bytes,
          gated_delta_rule,
          peak,
          sum_exp,
          sum_z_exp,
          noisy_argmax,
          swiglu,
          swiglu_backward,
          rms_norm_backward,
          attention_backward_scratch_bytes,
          attention_backward};
}

}  // namespace
}  // namespace rollout
