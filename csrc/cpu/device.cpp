#include "cpu/device.h"

#include <algorithm>

#include "cpu/check.h"

namespace rollout {

std::vector<const KernelTable*> supported_kernels() {
  std::vector<const KernelTable*> tables;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(ROLLOUT_EMULATE_AVX512)
  const bool avx512 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
#endif
#if defined(ROLLOUT_HAS_ZEN4)
  // Not on Intel's, which have these instructions, but where they are not known to pay.
  if (avx512 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") &&
      __builtin_cpu_supports("avx512vbmi")) {
    tables.push_back(&kZen4Kernels);
  }
#endif
  if (avx512) tables.push_back(&kAvx512Kernels);
  if (avx2) tables.push_back(&kAvx2Kernels);
#endif
  tables.push_back(&kPortableKernels);
  return tables;
}

Device::Device(const std::string& instruction_set, int threads)
    : threads_(threads), team_(std::max(threads, 1)) {
  require(threads >= 1, "threads must be at least 1");
  for (const KernelTable* table : supported_kernels()) {
    if (instruction_set == table->name) kernels_ = table;
  }
  require(kernels_, "this processor does not run that instruction set");
}

}  // namespace rollout
