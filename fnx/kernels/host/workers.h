// Threads that help a caller with a slow read or a large copy.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "../vocabulary.h"

namespace fnx::table {

using Clock = std::chrono::steady_clock;

// They start on first need, and park between calls. After `close` they can start again.
class Workers {
 public:
  explicit Workers(Index count) : count_(count) {}
  ~Workers() { close(); }

  Index count() const { return count_; }

  // The caller takes parts too. It wakes the workers only when a part has taken it longer than
  // `patience`, and never waits for one that has not begun.
  void run(Index parts, Clock::duration patience, const std::function<void(Index)>& part) {
    Job job{part, parts};
    bool has_asked = false;
    for (auto began = Clock::now(); job.take();) {
      const auto now = Clock::now();
      if (!has_asked && now - began > patience) has_asked = ask_for_help(job, count_);
      began = now;
    }
    if (has_asked) wait_for(job);
  }

  // Calls `range(first, stop)` over `count` rows in memory. A core can wait for only a few
  // scattered addresses at once, so many rows are shared out, among no more threads than cores.
  template <typename Range>
  void share(Index count, const Range& range) {
    if (count < kLeastShared) return range(0, count);
    const std::function<void(Index)> part = [&](Index index) {
      range(index * kRowsPerPart, std::min(count, (index + 1) * kRowsPerPart));
    };
    Job job{part, (count + kRowsPerPart - 1) / kRowsPerPart};
    const bool has_asked = ask_for_help(job, std::min(count_, other_cores_));
    while (job.take()) {
    }
    if (has_asked) wait_for(job);
  }

  void close() {
    std::vector<std::thread> leaving;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      leaving.swap(threads_);
      ++generation_;
    }
    called_.notify_all();
    for (std::thread& thread : leaving) thread.join();
  }

 private:
  static constexpr Index kLeastShared = 1536;  // fewer take less time than a thread takes to wake
  static constexpr Index kRowsPerPart = 256;

  struct Job {
    const std::function<void(Index)>& part;
    const Index parts;
    std::atomic<Index> next{0};
    int helpers = 0;

    bool take() {
      const Index index = next++;
      if (index < parts) part(index);
      return index < parts;
    }
  };

  bool ask_for_help(Job& job, Index most) {
    const Index wanted = std::min(most, job.parts - job.next - 1);
    if (wanted <= 0) return false;
    std::lock_guard<std::mutex> lock(mutex_);
    try {
      while (Index(threads_.size()) < wanted)
        threads_.emplace_back(&Workers::work, this, generation_);
    } catch (const std::system_error&) {  // at the limit on threads, the caller does more itself
    }
    calls_.insert(calls_.end(), wanted, &job);
    for (Index i = 0; i < wanted; ++i) called_.notify_one();
    return true;
  }

  void wait_for(Job& job) {
    std::unique_lock<std::mutex> lock(mutex_);
    calls_.erase(std::remove(calls_.begin(), calls_.end(), &job), calls_.end());
    finished_.wait(lock, [&] { return !job.helpers; });
  }

  void work(Index generation) {
    for (std::unique_lock<std::mutex> lock(mutex_);;) {
      called_.wait(lock, [&] { return generation != generation_ || !calls_.empty(); });
      if (generation != generation_) return;
      Job& job = *calls_.front();
      calls_.pop_front();
      ++job.helpers;
      lock.unlock();
      while (job.take()) {
      }
      lock.lock();
      if (!--job.helpers) finished_.notify_all();
    }
  }

  const Index count_;
  const Index other_cores_ = Index(std::thread::hardware_concurrency()) - 1;
  std::mutex mutex_;
  std::condition_variable called_, finished_;
  std::deque<Job*> calls_;  // one for each helper that a job could use
  std::vector<std::thread> threads_;
  Index generation_ = 0;  // of the threads that may stay
};

}  // namespace fnx::table
