// Threads that run one parallel loop after another.
//
// The calling thread leads: it runs the serial code, publishes each loop, and works on it too. A
// loop ends when its tasks are done, and not when every thread has come by. So a helper that the
// system has descheduled holds nobody up, unless it is in the middle of a task.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/kernel_table.h"
#include "cpu/waiting_room.h"

namespace rollout {

struct Part {
  int64_t first, count;
};

inline Part even_part(int64_t total, int64_t parts, int64_t index) {
  const int64_t first = total * index / parts;
  return {first, total * (index + 1) / parts - first};
}

class Team {
 public:
  explicit Team(int threads);

  int threads() const { return shares_.size(); }

  // Runs `body` while the other threads stand by for its loops.
  void run(size_t scratch_bytes, const std::function<void(Team&)>& body);

  // Keeps the threads for all the runs that `calls` makes. Getting and returning them are the only
  // moments at which every one of them must have a core.
  void keep_threads(const std::function<void()>& calls);

  // Runs task(0) .. task(count - 1) across the team, and returns when all are done. A task must not
  // throw.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    for_each_with_scratch(count, [&](int64_t index, char*) { task(index); });
  }

  // The same, where a task also gets the `scratch_bytes` of the thread that runs it.
  template <class Task>
  void for_each_with_scratch(int64_t count, const Task& task) {
    run_loop(count, {&task, [](const void* closure, int64_t index, char* scratch) {
                       (*static_cast<const Task*>(closure))(index, scratch);
                     }});
  }

  // For benchmarks: the tasks and the seconds of each loop between these two calls.
  using Trace = std::vector<std::pair<int64_t, double>>;
  void start_trace() { trace_.emplace(); }
  Trace end_trace() { return std::exchange(trace_, std::nullopt).value(); }

 private:
  struct Loop {
    const void* closure;
    void (*run_task)(const void* closure, int64_t index, char* scratch);
  };

  // A thread's part of a loop. Its next task and its end share a word, so that a claim is one
  // atomic addition, and a claim that succeeds is always for a task of the current loop.
  class alignas(kCacheLine) Share {
   public:
    void assign(Part tasks);
    int64_t claim();  // -1 if none is left

   private:
    std::atomic<uint64_t> tasks_{0};
  };

  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };

  void help(int thread, int size);
  void run_loop(int64_t count, Loop loop);
  void share_out(int64_t count, Loop loop);
  void run_tasks(int thread, int size, int most_empty_shares);
  char* scratch(int thread) const { return scratch_[thread * scratch_lines_].bytes; }

  std::recursive_mutex running_;
  std::vector<Share> shares_;
  int size_ = 0;  // the threads that are kept now, which may be fewer than the shares
  std::unique_ptr<Line[]> scratch_;
  size_t scratch_lines_ = 0;  // for each thread
  std::optional<Trace> trace_;

  static constexpr int64_t kDismissed = -1;
  alignas(kCacheLine) std::atomic<int64_t> loops_published_{0};  // or kDismissed
  Loop loop_{};
  alignas(kCacheLine) std::atomic<int64_t> unfinished_tasks_{0};
  WaitingRoom helpers_, leader_;
};

// Row-wise work is too brief to hand out a row at a time.
template <class Function>
void for_each_row_with_scratch(Team& team, int64_t rows, Function function) {
  constexpr int64_t kRowsPerTask = 4;
  team.for_each_with_scratch(ceil_div(rows, kRowsPerTask), [&](int64_t task, char* scratch) {
    const int64_t end = std::min(rows, (task + 1) * kRowsPerTask);
    for (int64_t row = task * kRowsPerTask; row < end; ++row) function(row, scratch);
  });
}

template <class Function>
void for_each_row(Team& team, int64_t rows, Function function) {
  for_each_row_with_scratch(team, rows, [&](int64_t row, char*) { function(row); });
}

}  // namespace rollout
