// Which pages of a table's files the operating system holds.
//
// Such a page is read through a mapping, with no system call. But a page that is not held would
// then be waited for alone, and asking about each costs as much as reading it. So a *survey* asks
// about all pages at once, maps those that are held, and notes them. It runs when reads keep
// finding pages in memory that it has not noted.
#pragma once

#include <sys/mman.h>

#include <deque>
#include <memory>
#include <utility>

#include "guarded_file.h"
#include "workers.h"

namespace fnx::table {

// Its notes may be out of date. That costs time, and never a wrong byte.
class File : public GuardedFile {
 public:
  explicit File(const Opened& opened)
      : GuardedFile(opened), held_(page_of(opened.size) / kWordBits + 1) {}

  Index page_of(Index byte) const { return byte >> page_bits_; }

  bool is_noted(Index start, Index size) const {
    for (Index page = page_of(start); page <= page_of(start + size - 1); ++page) {
      const uint64_t word = held_[page / kWordBits].load(std::memory_order_relaxed);
      if (!(word >> page % kWordBits & 1)) return false;
    }
    return true;
  }

  void note(Index start, Index size) {
    if (!bytes) return;
    populate(start, size);
    const Index stop = page_of(start + size - 1) + 1;
    for (Index page = page_of(start); page < stop;) {
      const Index count = std::min(stop - page, kWordBits - page % kWordBits);
      held_[page / kWordBits] |= ~uint64_t(0) >> (kWordBits - count) << page % kWordBits;
      page += count;
    }
  }

  void survey(Index start, Index size) {
    const std::vector<unsigned char> flags = residence(start, size);
    for (auto run = flags.begin(); (run = std::find(run, flags.end(), 1)) != flags.end();) {
      const auto end = std::find(run, flags.end(), 0);
      note((page_of(start) + (run - flags.begin())) << page_bits_, (end - run) << page_bits_);
      run = end;
    }
  }

  void forget() {
    for (auto& word : held_) word.store(0, std::memory_order_relaxed);
  }

 private:
  static constexpr Index kWordBits = 64;

  const int page_bits_ = __builtin_ctzll(page_size());
  std::vector<std::atomic<uint64_t>> held_;
};

// The bytes of a file that hold rows.
struct Extent {
  File* file;
  Index start, size;
};

class Surveyor {
 public:
  // Without a thread of its own, the gather that calls for a survey makes it.
  Surveyor(std::vector<Extent> extents, bool has_thread)
      : extents_(std::move(extents)), has_thread_(has_thread) {
    for (const Extent& extent : extents_) bytes_ += extent.size;
  }

  ~Surveyor() { stop(); }

  // About this many reads found their pages in memory, although they were not noted.
  void report_surprises(Index count) {
    std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
    if (!lock || is_running_) return;
    surprises_ += count;
    if (surprises_ * kBytesPerSurprise < bytes_ || Clock::now() < rested_at_) return;
    surprises_ = 0;
    if (!has_thread_) return survey();
    if (thread_.joinable()) thread_.join();
    is_running_ = true;
    try {
      thread_ = std::thread(&Surveyor::survey, this);
    } catch (const std::system_error&) {  // at the limit on threads, reads stay system calls
      is_running_ = false;
    }
  }

  // The caller has just read every page.
  void note_all() {
    for (const Extent& extent : extents_) extent.file->note(extent.start, extent.size);
  }

  void forget_all() {
    File* last = nullptr;
    for (const Extent& extent : extents_) {
      if (std::exchange(last, extent.file) != extent.file) last->forget();
    }
  }

  // The pages no longer count in the process's size, and can be evicted on request.
  void let_go() {
    stop();
    forget_all();
    for (const auto& [file, start, size] : extents_) {
      if (file->bytes) file->advise(start, size, MADV_DONTNEED);
    }
  }

  void renew_after_fork() {
    new (&mutex_) std::mutex;
    new (&thread_) std::thread;
    is_running_ = false;
    is_stopping_ = false;
  }

 private:
  static constexpr Index kBytesPerSurprise = 16 << 20;  // a larger table needs more evidence
  static constexpr Index kPieceBytes = 16 << 20;
  static constexpr int kRest = 20;  // times as long as the last survey took

  void survey() {
    const auto began = Clock::now();
    for (const auto& [file, start, size] : extents_) {
      for (Index at = 0; at < size && !is_stopping_ && file->is_intact(); at += kPieceBytes)
        file->survey(start + at, std::min(kPieceBytes, size - at));
    }
    const auto ended = Clock::now();
    rested_at_ = ended + kRest * (ended - began);
    is_running_ = false;
  }

  void stop() {
    std::lock_guard<std::mutex> lock(mutex_);
    is_stopping_ = true;
    if (thread_.joinable()) thread_.join();
    is_stopping_ = false;
    rested_at_ = {};
  }

  const std::vector<Extent> extents_;
  const bool has_thread_;
  Index bytes_ = 0;
  std::mutex mutex_;
  std::thread thread_;
  std::atomic<bool> is_running_{false}, is_stopping_{false};
  Index surprises_ = 0;
  Clock::time_point rested_at_;
};

}  // namespace fnx::table
