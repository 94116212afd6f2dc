// Where threads wait for a condition: they spin while it is likely to come soon, and then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cpu/kernel_table.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace rollout {

class alignas(kCacheLine) WaitingRoom {
 public:
  struct Patience {
    std::chrono::microseconds before_yielding, before_sleeping;
  };

  // The atomics that `ready` reads must be read and written in sequentially consistent order.
  template <class Condition>
  void wait(Patience patience, Condition ready) {
    using Clock = std::chrono::steady_clock;
    if (ready()) return;
    const auto start = Clock::now();
    for (Clock::duration waited{}; waited < patience.before_sleeping;
         waited = Clock::now() - start) {
      waited < patience.before_yielding ? pause() : std::this_thread::yield();
      if (ready()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, ready);
    --sleepers_;
  }

  // To be called after a condition has come true. It costs one load unless somebody sleeps.
  void wake() {
    if (!sleepers_) return;
    const std::lock_guard lock(mutex_);
    woken_.notify_all();
  }

 private:
  static void pause() {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable woken_;
};

}  // namespace rollout
