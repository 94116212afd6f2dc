// An instruction set and a team of threads.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cpu/kernel_table.h"

namespace rollout {

// The instruction sets that this processor runs, best first.
std::vector<const KernelTable*> supported_kernels();

struct Part {
  int64_t first, count;
};

inline Part even_part(int64_t total, int64_t parts, int64_t index) {
  const int64_t first = total * index / parts;
  return {first, total * (index + 1) / parts - first};
}

class Worker;

class Device {
 public:
  Device(const std::string& instruction_set, int threads);

  const KernelTable& kernels() const { return *kernels_; }
  int threads() const { return threads_; }

  // Runs `body` on every thread, each with `scratch_bytes` of its own. `body` must not throw.
  void run(size_t scratch_bytes, const std::function<void(Worker&)>& body);

 private:
  friend class Worker;

  struct alignas(kCacheLine) Counter {
    std::atomic<int> value{0};
  };
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };

  const KernelTable* kernels_ = nullptr;
  int threads_;
  std::mutex running_;
  std::unique_ptr<Line[]> scratch_;
  size_t scratch_lines_ = 0;         // for each thread
  std::vector<Counter> claimed_[2];  // tasks taken from each thread's share; phases alternate
  Counter arrived_, phase_;
};

// One thread's view of the team. Every thread makes the same calls of for_each, in the same order.
class Worker {
 public:
  Worker(Device& device, int index, int team_size)
      : device_(device), index_(index), team_size_(team_size) {}

  char* scratch() const { return device_.scratch_[index_ * device_.scratch_lines_].bytes; }

  // Runs task(0) .. task(count - 1) across the team, and returns when all are done. A thread walks
  // its own share in order, which keeps its reads sequential, and then helps with the others'.
  template <class Task>
  void for_each(int64_t count, Task task) {
    device_.claimed_[(phase_ + 1) % 2][index_].value.store(0, std::memory_order_relaxed);
    for (int turn = 0; turn < team_size_; ++turn) {
      const int owner = (index_ + turn) % team_size_;
      const Part share = even_part(count, team_size_, owner);
      std::atomic<int>& claimed = device_.claimed_[phase_ % 2][owner].value;
      while (claimed.load(std::memory_order_relaxed) < share.count) {
        const int next = claimed.fetch_add(1, std::memory_order_relaxed);
        if (next < share.count) task(share.first + next);
      }
    }
    wait_for_team();
  }

 private:
  void wait_for_team();

  Device& device_;
  const int index_, team_size_;
  int phase_ = 0;
};

}  // namespace rollout
