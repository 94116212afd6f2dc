#include "cpu/device.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace rollout {
namespace {

[[maybe_unused]] KernelTable with_dot_products(KernelTable table, const char* name,
                                               const ProductKernels& integers) {
  table.name = name, table.integers = integers;
  return table;
}

#if defined(__x86_64__)

// Not every compiler's __builtin_cpu_supports knows it.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

void add_faster_kernels(std::vector<KernelTable>& tables) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(ROLLOUT_EMULATE_AVX512)
  const bool avx512 = true, vnni = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#endif
#if defined(ROLLOUT_HAS_ZEN4)
  // Not on Intel's, which have these instructions, but where they are not known to pay.
  if (vnni && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") &&
      __builtin_cpu_supports("avx512vbmi")) {
    tables.push_back(kZen4Kernels);
  }
#endif
  if (vnni) tables.push_back(with_dot_products(kAvx512Kernels, "avx512-vnni", kAvx512VnniProducts));
  if (avx512) tables.push_back(kAvx512Kernels);
#if defined(ROLLOUT_HAS_AVX_VNNI)
  if (avx2 && has_avx_vnni()) {
    tables.push_back(with_dot_products(kAvx2Kernels, "avx2-vnni", kAvxVnniProducts));
  }
#endif
  if (avx2) tables.push_back(kAvx2Kernels);
}

#elif defined(ROLLOUT_HAS_NEON_DOT)

void add_faster_kernels(std::vector<KernelTable>& tables) {
#if defined(__APPLE__)
  const bool dot = true;  // in every Mac with an Arm processor
#elif defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  const bool dot = false;
#endif
  if (dot) tables.push_back(with_dot_products(kPortableKernels, "portable-dot", kNeonDotProducts));
}

#else

void add_faster_kernels(std::vector<KernelTable>&) {}

#endif

KernelTable kernels_named(const std::string& instruction_set) {
  for (const KernelTable& table : supported_kernels()) {
    if (instruction_set == table.name) return table;
  }
  throw std::invalid_argument("this processor does not run that instruction set");
}

}  // namespace

std::vector<KernelTable> supported_kernels() {
  std::vector<KernelTable> tables;
  add_faster_kernels(tables);
  tables.push_back(kPortableKernels);
  return tables;
}

Device::Device(const std::string& instruction_set, int threads)
    : kernels_(kernels_named(instruction_set)), team_(threads) {}

}  // namespace rollout
