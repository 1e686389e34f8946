// A decode step makes hundreds of short calls, and waking a thread takes as long as one of them.
// So these workers spin for a moment before they sleep, which XLA's own do not.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "../host/subnormals.h"
#include "kernels.h"

namespace fnx {
namespace {

constexpr Index kLeastSharedWork = 100'000;
constexpr std::chrono::microseconds kSpin(2500);  // longer than Python takes between two steps

std::atomic<int> wanted_threads{1};

class Pool {
 public:
  void run(Index count, const std::function<void(Index)>& task) {
    std::lock_guard<std::mutex> one_caller(turn_);
    for (; started_ < thread_count(); ++started_) std::thread(&Pool::work, this, started_).detach();
    task_ = &task;
    first_ = end_;
    end_ += count;
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
    while (take()) {
    }
    while (done_ != end_) std::this_thread::yield();
  }

 private:
  // Tickets only ever grow, so a worker that is late cannot take a task of a finished call.
  bool take() {
    Index ticket = next_;
    do {
      if (ticket >= end_) return false;
    } while (!next_.compare_exchange_weak(ticket, ticket + 1));
    (*task_)(ticket - first_);
    ++done_;
    return true;
  }

  void work(int number) {
    const KeepingSubnormals mode;
    using Clock = std::chrono::steady_clock;
    for (auto busy = Clock::now();;) {
      if (number < thread_count() && take()) {
        busy = Clock::now();
      } else if (Clock::now() - busy < kSpin) {
        std::this_thread::yield();
      } else {
        std::unique_lock<std::mutex> lock(bed_);
        ++sleepers_;
        alarm_.wait(lock, [&] { return next_ < end_ && number < thread_count(); });
        --sleepers_;
        busy = Clock::now();
      }
    }
  }

  std::mutex turn_, bed_;
  std::condition_variable alarm_;
  std::atomic<Index> next_{0}, end_{0}, done_{0};
  std::atomic<int> sleepers_{0};
  const std::function<void(Index)>* task_ = nullptr;
  Index first_ = 0;
  int started_ = 1;
};

}  // namespace

int thread_count() { return wanted_threads; }

void parallel(Index count, Index work, const std::function<void(Index)>& task) {
  static Pool* pool = new Pool;  // never destroyed, since its threads outlive `main`
  if (count > 1 && work >= kLeastSharedWork && thread_count() > 1) return pool->run(count, task);
  for (Index i = 0; i < count; ++i) task(i);
}

}  // namespace fnx

extern "C" __attribute__((visibility("default"))) void fnx_set_threads(int count) {
  fnx::wanted_threads = count;
}
