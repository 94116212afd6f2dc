#include "cpu/team.h"

#include <cfenv>
#include <exception>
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

using std::chrono::microseconds;

// A step has hundreds of loops, microseconds apart, and waking a thread takes tens of microseconds.
// A helper yields soon, in case a thread with a task needs its core. The leader never does, since
// another process could then keep its core for milliseconds while the whole team waits.
constexpr WaitingRoom::Patience kHelperPatience{microseconds(5), microseconds(300)};
constexpr WaitingRoom::Patience kLeaderPatience{microseconds(200), microseconds(200)};

// A helper stops looking for tasks after this many empty shares in a row, or the searches of a
// large team would grow with the square of its size. The leader looks at every share.
constexpr int kEmptySharesForHelper = 4;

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

// Calls work(thread, number of threads) on each thread. The caller's is thread 0.
void on_threads(int threads, const std::function<void(int, int)>& work) {
#if defined(_OPENMP)
  // OpenMP only lends the threads: they are torch's, so two pools never spin against each other.
  if (!forked) {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  std::vector<std::thread> helpers;
  for (int thread = 1; thread < threads; ++thread) helpers.emplace_back(work, thread, threads);
  work(0, threads);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void Team::Share::assign(Part tasks) {
  tasks_.store(uint64_t(tasks.first + tasks.count) << 32 | tasks.first, std::memory_order_release);
}

int64_t Team::Share::claim() {
  const auto next_of = [](uint64_t tasks) -> int64_t {
    return uint32_t(tasks) < tasks >> 32 ? int64_t(uint32_t(tasks)) : -1;
  };
  // Looking first leaves an empty share's cache line with everybody who reads it.
  if (next_of(tasks_.load(std::memory_order_relaxed)) < 0) return -1;
  return next_of(tasks_.fetch_add(1, std::memory_order_acquire));
}

Team::Team(int threads) {
  require(threads >= 1, "threads must be at least 1");
  shares_ = std::vector<Share>(threads);
}

void Team::run(size_t scratch_bytes, const std::function<void(Team&)>& body) {
  keep_threads([&] {
    if (const size_t lines = scratch_bytes / kCacheLine + 1; lines > scratch_lines_) {
      scratch_.reset(new Line[2 * lines * shares_.size()]);  // doubled, as contexts grow by steps
      scratch_lines_ = 2 * lines;
    }
    const FloatMode mode;
    body(*this);
  });
}

void Team::keep_threads(const std::function<void()>& calls) {
  const std::lock_guard lock(running_);
  if (size_) return calls();
  loops_published_ = 0;
  std::exception_ptr error;  // none may leave a parallel region
  on_threads(shares_.size(), [&](int thread, int size) {
    if (thread) return help(thread, size);
    size_ = size;
    try {
      calls();
    } catch (...) {
      error = std::current_exception();
      // Without one, this is Python ending a daemon thread at exit, by unwinding its stack.
      while (!error) std::this_thread::sleep_for(std::chrono::hours(1));
    }
    size_ = 0;
    loops_published_ = kDismissed;
    helpers_.wake();
  });
  if (error) std::rethrow_exception(error);
}

void Team::help(int thread, int size) {
  const FloatMode mode;
  for (int64_t seen = 0;;) {
    helpers_.wait(kHelperPatience, [&] { return loops_published_ != seen; });
    if ((seen = loops_published_) == kDismissed) return;
    run_tasks(thread, size, kEmptySharesForHelper);
  }
}

void Team::run_loop(int64_t count, Loop loop) {
  if (!trace_) return share_out(count, loop);
  const auto start = std::chrono::steady_clock::now();
  share_out(count, loop);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  trace_->emplace_back(count, taken.count());
}

void Team::share_out(int64_t count, Loop loop) {
  if (count <= 1 || size_ == 1) {
    for (int64_t task = 0; task < count; ++task) loop.run_task(loop.closure, task, scratch(0));
    return;
  }
  loop_ = loop;
  unfinished_tasks_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < size_; ++thread) {
    shares_[thread].assign(even_part(count, size_, thread));
  }
  ++loops_published_;
  helpers_.wake();
  run_tasks(0, size_, size_);
  leader_.wait(kLeaderPatience, [&] { return unfinished_tasks_ == 0; });
}

// A thread walks its own share in order, which keeps its reads sequential, and then the others'.
void Team::run_tasks(int thread, int size, int most_empty_shares) {
  int64_t done = 0;
  for (int turn = 0, empty = 0; turn < size && empty < most_empty_shares; ++turn) {
    Share& share = shares_[(thread + turn) % size];
    ++empty;
    // `loop_` may be read only after a claim, which keeps the leader from replacing it.
    for (int64_t task; (task = share.claim()) >= 0; ++done, empty = 0) {
      loop_.run_task(loop_.closure, task, scratch(thread));
    }
  }
  if (done && (unfinished_tasks_ -= done) == 0) leader_.wake();
}

}  // namespace rollout
