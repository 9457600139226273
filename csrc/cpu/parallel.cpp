#include "cpu/parallel.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace unweight {
namespace {
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Longer than the gaps within a decode step, and far shorter than a time slice.
constexpr Clock::duration kSpinTime = 200us;
// OpenMP takes its threads back at a barrier. A wait this long there means that one had no core, so
// threads of our own serve for a while: for so long that such waits take 2% of the time at most.
constexpr Clock::duration kLongWait = 500us;
constexpr int kRestPerWait = 50;
constexpr Clock::duration kMaxRest = 2s;

std::atomic<const OpenMp*> lent_openmp{nullptr};
thread_local bool is_in_task = false;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Where one thread waits for a condition: it spins briefly, and then sleeps until it is woken.
class alignas(kCacheLineBytes) Waiter {
 public:
  template <class Condition>
  void wait(const Condition& holds, bool yields) {
    if (holds()) return;
    for (const auto end = Clock::now() + kSpinTime; Clock::now() < end;) {
      for (int i = 0; i < 64; ++i, relax()) {
        if (holds()) return;
      }
      if (yields) std::this_thread::yield();
    }
    for (is_asleep_ = true; !holds(); is_asleep_ = true) {
      std::unique_lock lock(mutex_);
      woken_.wait(lock, [&] { return !is_asleep_; });
    }
    is_asleep_ = false;
  }

  // Call this after making the condition hold.
  void wake() {
    if (!is_asleep_ || !is_asleep_.exchange(false)) return;
    mutex_.lock();  // The sleeper is now either waiting, or yet to look at the flag.
    mutex_.unlock();
    woken_.notify_one();
  }

 private:
  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

struct Job {
  size_t tasks;
  TaskFunction function;
  const void* work;
};

// One caller's tasks, which its workers take in order. The caller is worker 0.
class TaskQueue {
 public:
  void run(const Job& job, size_t threads) {
    job_ = job;
    unfinished_ = job.tasks;
    offer_ = uint64_t{job.tasks} << kThreadBits | threads;
    for (size_t i = 0; i < std::min(threads - 1, waiters.size()); ++i) waiters[i].wake();
    while (run_one(0)) continue;
    // Sleeping frees this core for a worker that lost its own in the middle of a task.
    caller_.wait([&] { return unfinished_ == 0; }, false);
    if (!has_failed_) return;
    has_failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  // A worker's life. It yields as it spins, so that on a shared core it leaves between tasks.
  void serve(size_t worker, Waiter& waiter) {
    while (!is_closed_) {
      while (run_one(worker)) continue;
      waiter.wait([&] { return is_offered(offer_, worker) || is_closed_; }, true);
    }
  }

  void open() { is_closed_ = false; }

  void close() {
    is_closed_ = true;
    for (Waiter& waiter : waiters) waiter.wake();
  }

  std::deque<Waiter> waiters;  // Those of workers 1 and up.

 private:
  // An offer is the number of tasks left, above the number of threads that may take them.
  static constexpr unsigned kThreadBits = 16;
  static constexpr uint64_t kOneTask = 1 << kThreadBits;
  static_assert(kMaxThreads < kOneTask);

  static bool is_offered(uint64_t offer, size_t worker) {
    return offer >= kOneTask && worker < offer % kOneTask;
  }

  // The job is read only once a task is taken, and cannot change until that task has finished.
  bool run_one(size_t worker) {
    uint64_t offer = offer_;
    do {
      if (!is_offered(offer, worker)) return false;
    } while (!offer_.compare_exchange_weak(offer, offer - kOneTask));
    is_in_task = true;
    try {
      if (!has_failed_) job_.function(job_.work, job_.tasks - offer / kOneTask, worker);
    } catch (...) {
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
    is_in_task = false;
    if (--unfinished_ == 0 && worker) caller_.wake();
    return true;
  }

  alignas(kCacheLineBytes) std::atomic<uint64_t> offer_{0};
  Job job_{};
  std::atomic<size_t> unfinished_{0};
  std::atomic<bool> is_closed_{false}, has_failed_{false};
  std::exception_ptr failure_;
  Waiter caller_;
};

// Threads that end soon after their caller. It cannot join them: on Windows it destroys this object
// under the loader's lock, which a thread needs in order to end. So they share the queue with it.
class OwnWorkers {
 public:
  ~OwnWorkers() { queue_->close(); }

  void run(const Job& job, size_t threads) {
    try {
      for (; started_ + 1 < threads; ++started_) {
        if (queue_->waiters.size() == started_) queue_->waiters.emplace_back();
        std::thread(&TaskQueue::serve, queue_, started_ + 1, std::ref(queue_->waiters.back()))
            .detach();
      }
    } catch (const std::system_error&) {
      // The threads that did start take all the tasks.
    }
    queue_->run(job, threads);
  }

 private:
  const std::shared_ptr<TaskQueue> queue_ = std::make_shared<TaskQueue>();
  size_t started_ = 0;
};

// OpenMP's threads, held in one parallel region from the first job until they are given back.
class BorrowedWorkers {
 public:
  // Whether they are held, or could now be borrowed.
  bool borrow(size_t threads) {
    if (openmp_) return true;
    const auto start = Clock::now();
    if (start < rest_end_ || !(openmp_ = lent_openmp)) return false;
    while (queue_.waiters.size() + 1 < threads) queue_.waiters.emplace_back();
    queue_.open();
    arrived_ = 0;
    openmp_->start(serve, this, static_cast<unsigned>(threads));
    rest_if_slow(start);
    return true;
  }

  void run(const Job& job, size_t threads) { queue_.run(job, threads); }

  void give_back() {
    if (!openmp_) return;
    const auto start = Clock::now();
    queue_.close();
    std::exchange(openmp_, nullptr)->end();
    rest_if_slow(start);
  }

 private:
  static void serve(void* self) {
    BorrowedWorkers& workers = *static_cast<BorrowedWorkers*>(self);
    const size_t worker = ++workers.arrived_;
    workers.queue_.serve(worker, workers.queue_.waiters[worker - 1]);
  }

  void rest_if_slow(Clock::time_point start) {
    const auto now = Clock::now();
    if (now - start > kLongWait) rest_end_ = now + std::min(kRestPerWait * (now - start), kMaxRest);
  }

  TaskQueue queue_;
  const OpenMp* openmp_ = nullptr;
  std::atomic<size_t> arrived_{0};
  Clock::time_point rest_end_{};
};

struct Workers {
  OwnWorkers own;
  BorrowedWorkers borrowed;
};

thread_local std::unique_ptr<Workers> workers;
thread_local size_t hot_scopes = 0;

#ifndef _WIN32
// A forked child has none of its parent's threads, and GNU OpenMP would wait for them for ever.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  lent_openmp = nullptr;
  static_cast<void>(workers.release());
});
#endif

}  // namespace

void borrow_openmp(const OpenMp* openmp) { lent_openmp = openmp; }

HotWorkers::HotWorkers() { ++hot_scopes; }

HotWorkers::~HotWorkers() {
  if (--hot_scopes == 0 && workers) workers->borrowed.give_back();
}

void run_tasks(size_t tasks, size_t threads, TaskFunction function, const void* work) {
  if (tasks <= 1 || threads <= 1 || is_in_task) {
    for (size_t task = 0; task < tasks; ++task) function(work, task, 0);
    return;
  }
  if (!workers) workers = std::make_unique<Workers>();
  const HotWorkers hot;
  const Job job{tasks, function, work};
  // Asking OpenMP for fewer threads than torch does would make it end and restart the others.
  threads = std::min(threads, kMaxThreads);
  if (workers->borrowed.borrow(threads)) return workers->borrowed.run(job, threads);
  workers->own.run(job, std::min(threads, tasks));
}

}  // namespace unweight
