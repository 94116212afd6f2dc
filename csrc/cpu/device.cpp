#include "cpu/device.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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

[[maybe_unused]] KernelTable with_bfloat16_products(KernelTable table, const char* name,
                                                    const ProductKernels& bfloat16s) {
  table.name = name, table.bfloat16s = bfloat16s;
  return table;
}

#if defined(__x86_64__)

// For the features that not every compiler's __builtin_cpu_supports knows.
struct ExtendedFeatures {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit ExtendedFeatures(int subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

[[maybe_unused]] bool has_avx_vnni() { return ExtendedFeatures(1).eax >> 4 & 1; }
[[maybe_unused]] bool has_avx512_bf16() { return ExtendedFeatures(1).eax >> 5 & 1; }

// The system must be able to save the tiles too. Linux can from 5.16 on.
[[maybe_unused]] bool has_amx_bf16() {
#if defined(__linux__)
  constexpr int kGetSupportedState = 0x1021, kTileData = 18;
  uint64_t state = 0;
  return ExtendedFeatures(0).edx >> 22 & 1 &&
         syscall(SYS_arch_prctl, kGetSupportedState, &state) == 0 && state >> kTileData & 1;
#else
  return false;
#endif
}

void add_faster_kernels(std::vector<KernelTable>& tables) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(ROLLOUT_EMULATE_AVX512)
  [[maybe_unused]] const bool avx512 = true, vnni = true, bf16 = true, amx = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  [[maybe_unused]] const bool bf16 = vnni && has_avx512_bf16(), amx = bf16 && has_amx_bf16();
#endif
  const KernelTable with_vnni =
      with_dot_products(kAvx512Kernels, "avx512-vnni", kAvx512VnniProducts);
#if defined(ROLLOUT_HAS_AMX)
  if (amx) tables.push_back(with_bfloat16_products(with_vnni, "avx512-amx", kAmxProducts));
#endif
#if defined(ROLLOUT_HAS_ZEN4) && defined(ROLLOUT_HAS_AVX512_BF16)
  // Not on Intel's, which have these instructions, but where FP8 is not known to gain from them.
  if (bf16 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vbmi")) {
    tables.push_back(with_bfloat16_products(kZen4Kernels, "zen4", kAvx512Bf16Products));
  }
#endif
#if defined(ROLLOUT_HAS_AVX512_BF16)
  if (bf16) tables.push_back(with_bfloat16_products(with_vnni, "avx512-bf16", kAvx512Bf16Products));
#endif
  if (vnni) tables.push_back(with_vnni);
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
