// The whole template. A file under isa/ sets ROLLOUT_LANES, includes this and names the result.
#pragma once

#include "cpu/simd/attention.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/logits.h"
#include "cpu/simd/matmul.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/pack.h"

namespace rollout {
namespace {

constexpr KernelTable make_table(const char* name) {
  return {name,
          kLanes,
          pack,
          panels_per_task,
          matmul,
          embed,
          add_rms_norm,
          quantise,
          dequantise,
          quantise_operand,
          store_kv,
          move_kv,
          attend_scratch_bytes,
          attend,
          peak,
          sum_exp,
          noisy_argmax};
}

}  // namespace
}  // namespace rollout
