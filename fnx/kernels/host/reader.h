// Reading scattered records: from a mapping where their pages are held, and else by queued reads.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "held_pages.h"
#include "row_cache.h"

namespace fnx::table {

// As in `fnx/ple/formats/stored.py`.
struct Strip {
  Index file;   // or -1 for an array
  Index start;  // in that file, or else the array's address
  Index rows, size;
  Index padded_to;  // the size of the pages that hold whole rows only, or 0

  Index offset(Index row) const {
    if (!padded_to) return start + row * size;
    const Index per_page = padded_to / size;
    return start + row / per_page * padded_to + row % per_page * size;
  }
};

struct Layout {
  Index file_count, shard_count, strips_per_shard;
  const Opened* files;
  const Strip* strips;
  Index workers, queues_reads;
};

// A read that fell short, or with a size of 0 a file that has changed.
struct Failure {
  Index file = -1, start = 0, size = 0, error = 0;

  explicit operator bool() const { return file >= 0; }
};

class Reader {
  // One strip's share of one row.
  struct Piece {
    int32_t file, size;
    Index start;
    uint8_t* out;
  };

 public:
  struct Plan {
    std::vector<Piece> held, others;
    std::vector<bool> is_file_used;
    Index pages = 0;
    Index queued = 0;             // of the first `others`, already
    bool needs_the_disk = false;  // by a sample of the `others`
  };

  explicit Reader(const Layout& layout)
      : files_(layout.files, layout.files + layout.file_count),
        strips_(layout.strips, layout.strips + layout.shard_count * layout.strips_per_shard),
        strips_per_shard_(layout.strips_per_shard),
        queues_reads_(layout.queues_reads),
        workers_(layout.workers),
        surveyor_(extents(), layout.workers > 0) {}

  // Takes rows in the order of their ids.
  Plan plan(const std::vector<Row>& rows, bool was_queued) {
    Plan plan;
    plan.queued = was_queued ? kQueuedRows * strips_per_shard_ : 0;
    plan.is_file_used.resize(files_.size());
    plan.held.reserve(rows.size() * strips_per_shard_);
    std::vector<std::pair<Index, Index>> last_pages(strips_per_shard_,
                                                    {-1, -1});  // with their files
    for_each_piece(rows, [&](const Piece& piece, Index column) {
      if (piece.file < 0) return plan.held.push_back(piece);
      const File& file = files_[piece.file];
      const Index first = file.page_of(piece.start);
      const Index last = file.page_of(piece.start + piece.size - 1);
      const auto before = std::exchange(last_pages[column], {piece.file, last});
      plan.pages += last - first + (before != std::pair<Index, Index>(piece.file, first));
      plan.is_file_used[piece.file] = true;
      (file.is_noted(piece.start, piece.size) ? plan.held : plan.others).push_back(piece);
    });
    if (!was_queued) sample(plan);  // or its own reads would pass for a sign of a warm table
    return plan;
  }

  // No more than a disk's queue holds, or this too would wait.
  bool queue_if_cold(const Plan& plan) const {
    if (!plan.needs_the_disk || !queues_reads_) return false;
    const Index count = std::min<Index>(plan.others.size(), kQueuedRows * strips_per_shard_);
    for (Index i = 0; i < count; ++i) queue(plan.others[i]);
    return true;
  }

  Failure read(const std::vector<Row>& rows, Plan& plan) {
    // The first check spares a file that is known to have shrunk from the signal.
    const bool is_mapping_sound = plan.held.empty() || are_intact(plan);
    if (is_mapping_sound) copy(plan);
    if (is_mapping_sound && read_from_files(plan) && are_intact(plan)) return {};
    return read_one_by_one(rows, plan);
  }

  Workers& workers() { return workers_; }

  void prewarmed() { surveyor_.note_all(); }

  void close() {
    workers_.close();
    surveyor_.let_go();
  }

  void renew_after_fork() {
    new (&workers_) Workers(workers_.count());
    surveyor_.renew_after_fork();
  }

 private:
  static constexpr Index kSampled = 4;
  static constexpr size_t kCopiedAtOnce = 16;
  static constexpr std::chrono::microseconds kWarmCopies{40};  // for that many
  static constexpr Index kQueuedRows = 256;  // in a part, which is about what a disk's queue holds
  static constexpr Index kUnqueuedParts = 512;
  static constexpr std::chrono::microseconds kWarmRead{5};  // a longer one has waited for the disk

  std::vector<Extent> extents() {
    std::vector<Extent> found;
    for (const Strip& strip : strips_) {
      const Index size = strip.offset(strip.rows - 1) + strip.size - strip.start;
      if (strip.file >= 0) found.push_back({&files_[strip.file], strip.start, size});
    }
    return found;
  }

  template <typename Visit>
  void for_each_piece(const std::vector<Row>& rows, Visit visit) const {
    const Strip* shard = strips_.data();
    Index first_id = 0;
    for (const Row& row : rows) {
      for (; row.id >= first_id + shard->rows; shard += strips_per_shard_) first_id += shard->rows;
      uint8_t* out = row.record;
      for (Index column = 0; column < strips_per_shard_; ++column) {
        const Strip& strip = shard[column];
        const Index start = strip.offset(row.id - first_id);
        visit(Piece{int32_t(strip.file), int32_t(strip.size), start, out}, column);
        out += strip.size;
      }
    }
  }

  void sample(Plan& plan) {
    const Index count = plan.others.size();
    const Index sampled = std::min(count, kSampled);
    Index found = 0;
    for (; found < sampled; ++found) {
      const Piece& piece = plan.others[found * count / sampled];
      if (!files_[piece.file].is_in_memory(piece.start, piece.size)) break;
    }
    plan.needs_the_disk = found < sampled;
    if (found) surveyor_.report_surprises(count * found / sampled);
  }

  const uint8_t* address(const Piece& piece) const {
    if (piece.file < 0) return reinterpret_cast<const uint8_t*>(piece.start);
    return files_[piece.file].bytes + piece.start;
  }

  bool was_evicted(const Piece& piece) const {
    if (piece.file < 0) return false;
    const File& file = files_[piece.file];
    return file.tells_residence() && !file.is_in_memory(piece.start, piece.size);
  }

  // Pieces whose pages turn out to be gone join the `others`.
  void copy(Plan& plan) {
    std::mutex mutex;
    std::atomic<bool> are_notes_stale{false};
    plan.others.reserve(plan.others.size() + plan.held.size());  // a worker must not throw
    workers_.share(plan.held.size(), [&](Index first, Index stop) {
      const Piece* const begin = plan.held.data() + first;
      const Piece* const end = plan.held.data() + stop;
      const Piece* const left = are_notes_stale ? begin : copy_while_held(begin, end);
      if (left == end) return;
      if (!are_notes_stale.exchange(true)) surveyor_.forget_all();
      std::lock_guard<std::mutex> lock(mutex);
      plan.others.insert(plan.others.end(), left, end);
    });
  }

  // After slow copies, the next are checked first. Returns the first piece that it did not copy.
  const Piece* copy_while_held(const Piece* piece, const Piece* const end) {
    const auto is_gone = [this](const Piece& piece) { return was_evicted(piece); };
    for (auto began = Clock::now(); piece < end;) {
      const Piece* const stop = piece + std::min<size_t>(kCopiedAtOnce, end - piece);
      if (was_slow_ && was_slow_.exchange(false)) {
        if (std::any_of(piece, stop, is_gone)) break;
        began = Clock::now();
      }
      for (; piece < stop; ++piece) {
        if (size_t(end - piece) > kAhead) prefetch(address(piece[kAhead]), piece[kAhead].size);
        std::memcpy(piece->out, address(*piece), piece->size);
      }
      const auto now = Clock::now();
      if (now - std::exchange(began, now) > kWarmCopies) was_slow_ = true;
    }
    return piece;
  }

  bool read_from_files(const Plan& plan) {
    const std::vector<Piece>& pieces = plan.others;
    const Index count = pieces.size();
    if (!count) return true;
    const Index rows = count / strips_per_shard_;
    const Index step =
        strips_per_shard_ * (queues_reads_ ? kQueuedRows : rows / kUnqueuedParts + 1);
    std::atomic<bool> has_failed{false};
    workers_.run((count + step - 1) / step, step * kWarmRead, [&](Index part) {
      const Index stop = std::min(count, (part + 1) * step);
      for (Index i = std::max(part * step, plan.queued); i < stop && queues_reads_; ++i)
        queue(pieces[i]);
      for (Index i = part * step; i < stop && !has_failed; ++i) {
        if (read_piece(pieces[i])) has_failed = true;
      }
    });
    return !has_failed;
  }

  void queue([[maybe_unused]] const Piece& piece) const {
#ifdef POSIX_FADV_WILLNEED
    if (piece.file < 0) return;
    posix_fadvise(files_[piece.file].opened.descriptor, piece.start, piece.size,
                  POSIX_FADV_WILLNEED);
#endif
  }

  Failure read_piece(const Piece& piece) const {
    if (piece.file < 0) {
      std::memcpy(piece.out, address(piece), piece.size);
      return {};
    }
    ssize_t moved;
    do {
      moved = pread(files_[piece.file].opened.descriptor, piece.out, piece.size, piece.start);
    } while (moved < 0 && errno == EINTR);
    if (moved == piece.size) return {};
    return {piece.file, piece.start, piece.size, moved < 0 ? errno : 0};
  }

  bool are_intact(const Plan& plan) {
    for (size_t i = 0; i < files_.size(); ++i) {
      if (!plan.is_file_used[i]) continue;
      if (!files_[i].is_unchanged()) return false;
      if (!plan.held.empty() && files_[i].has_faulted()) {
        files_[i].forget();
        return false;
      }
    }
    return true;
  }

  // Finds the first failure, whichever thread or mapping met one. A passing fault leaves none.
  Failure read_one_by_one(const std::vector<Row>& rows, const Plan& plan) const {
    Failure failure;
    for_each_piece(rows, [&](const Piece& piece, Index) {
      if (!failure) failure = read_piece(piece);
    });
    for (size_t i = 0; i < files_.size() && !failure; ++i) {
      if (plan.is_file_used[i] && !files_[i].is_unchanged()) failure.file = i;
    }
    return failure;
  }

  std::deque<File> files_;
  const std::vector<Strip> strips_;
  const Index strips_per_shard_;
  const bool queues_reads_;
  Workers workers_;
  Surveyor surveyor_;
  std::atomic<bool> was_slow_{false};
};

}  // namespace fnx::table
