#include "cpu/device.h"

#include <cfenv>
#include <thread>

#include "cpu/check.h"

#if defined(_OPENMP)
#include <omp.h>
#include <pthread.h>
#endif
#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace rollout {
namespace {

// Gives every thread the same floating-point mode, whatever the host program set on some of them.
class FloatMode {
 public:
  FloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040);  // flush subnormals, which cost a microcode assist each
#endif
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

#if defined(_OPENMP)
// OpenMP's threads do not survive a fork, and a child would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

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

Device::Device(const std::string& instruction_set, int threads) : threads_(threads) {
  require(threads >= 1, "threads must be at least 1");
  for (const KernelTable* table : supported_kernels()) {
    if (instruction_set == table->name) kernels_ = table;
  }
  require(kernels_, "this processor does not run that instruction set");
  for (auto& counters : claimed_) counters = std::vector<Counter>(threads);
}

void Device::run(size_t scratch_bytes, const std::function<void(Worker&)>& body) {
  const std::lock_guard lock(running_);
  if (const size_t lines = scratch_bytes / kCacheLine + 1; lines > scratch_lines_) {
    scratch_.reset(new Line[2 * lines * threads_]);  // doubled, as contexts grow step by step
    scratch_lines_ = 2 * lines;
  }
  for (Counter& counter : claimed_[0]) counter.value = 0;
  phase_.value = 0;

  const auto work = [&](int index, int team_size) {
    const FloatMode mode;
    Worker worker(*this, index, team_size);
    body(worker);
  };
#if defined(_OPENMP)
  // OpenMP only lends the threads: they are torch's, so two pools never spin against each other.
  if (!forked) {
#pragma omp parallel num_threads(threads_)
    work(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  std::vector<std::thread> helpers;
  for (int index = 1; index < threads_; ++index) helpers.emplace_back(work, index, threads_);
  work(0, threads_);
  for (std::thread& helper : helpers) helper.join();
}

// A step has hundreds of these, microseconds apart, so spin. Yield soon, in case the thread that
// we wait for needs this core.
void Worker::wait_for_team() {
  constexpr int kSpinsBeforeYield = 1000;
  ++phase_;
  if (device_.arrived_.value.fetch_add(1, std::memory_order_acq_rel) == team_size_ - 1) {
    device_.arrived_.value.store(0, std::memory_order_relaxed);
    device_.phase_.value.store(phase_, std::memory_order_release);
    return;
  }
  for (int spins = 0; device_.phase_.value.load(std::memory_order_acquire) != phase_;) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace rollout
