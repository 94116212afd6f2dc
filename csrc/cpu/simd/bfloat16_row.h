// How a tile multiplies in bfloat16. A word holds two consecutive inputs, in the activations and in
// each of a panel's two vectors. AVX-512's dot product and AMX both take that layout.
// Zeros pad each leaf of the sum to whole runs, so that no instruction straddles two leaves.
#pragma once

#include "cpu/simd/tile.h"

namespace rollout {
namespace {

ROLLOUT_INLINE Floats first_of_pairs(Floats pairs) { return Floats(Words(pairs) << 16); }
ROLLOUT_INLINE Floats second_of_pairs(Floats pairs) { return Floats(Words(pairs) & 0xffff0000u); }

struct Bfloat16Row : PlainRow<ElementType::kFloat32, 2> {
  static constexpr int kInputs = 2;

  static ROLLOUT_INLINE Floats broadcast(const float* pair) {
    return Floats(Ints{} + load<int32_t>(pair));
  }

  static ROLLOUT_INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX512BF16__)
    Floats result = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
    sum = result;
#else  // the instruction's definition, for the tests' emulated build
    sum = fma(second_of_pairs(a), second_of_pairs(b), sum);
    sum = fma(first_of_pairs(a), first_of_pairs(b), sum);
#endif
  }
};

}  // namespace
}  // namespace rollout
