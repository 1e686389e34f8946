#include "mappings.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

namespace fnx {
namespace {

// They mostly sleep. Enough of them keep a disk's queue full while the first expert is multiplied.
constexpr int kReaders = 16;
constexpr Index kAdvisedBytes = 128 << 10;  // Linux may drop what one call asks for beyond this
[[maybe_unused]] constexpr Index kHugePage = 2 << 20;
const Index kPage = sysconf(_SC_PAGESIZE);

// Touching a page that a file has lost raises SIGBUS. The handler swaps that file's whole mapping
// for zeros and marks it, so that the product ends and its output can be spoilt.
struct Guard {
  std::atomic<uint8_t*> start{nullptr};
  std::atomic<Index> size{0};
  std::atomic<bool> has_faulted{false};
  Guard* next = nullptr;
};

std::atomic<Guard*> guards{nullptr};  // never freed, since the handler can take no lock
struct sigaction earlier_handler;

void on_bus_error(int, siginfo_t* info, void*) {
  const uint8_t* address = static_cast<const uint8_t*>(info->si_addr);
  for (Guard* guard = guards; guard; guard = guard->next) {
    uint8_t* start = guard->start;
    if (!start || address < start || address >= start + guard->size) continue;
    guard->has_faulted = true;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    if (mmap(start, guard->size, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
  }
  sigaction(SIGBUS, &earlier_handler, nullptr);
  raise(SIGBUS);
}

Guard* guard(uint8_t* start, Index size) {
  static std::mutex turn;
  std::lock_guard<std::mutex> lock(turn);
  if (!guards) {
    struct sigaction handler = {};
    handler.sa_sigaction = on_bus_error;
    handler.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &handler, &earlier_handler);
  }
  Guard* free = guards;
  while (free && free->start) free = free->next;
  if (!free) {
    free = new Guard;
    free->next = guards;
    guards = free;
  }
  free->has_faulted = false;
  free->size = size;
  free->start = start;
  return free;
}

Index modified_ns(const struct stat& status) {
#ifdef __APPLE__
  return status.st_mtimespec.tv_sec * 1'000'000'000 + status.st_mtimespec.tv_nsec;
#else
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
#endif
}

// These two are rows of Python's arrays.
struct Opened {
  Index descriptor, size, modified_ns;
};

struct Span {
  Index file, start, size;
};

class File {
 public:
  explicit File(const Opened& opened) : opened_(opened) {
    void* start = mmap(nullptr, opened.size, PROT_READ, MAP_SHARED, opened.descriptor, 0);
    if (start == MAP_FAILED) return;
    guard_ = guard(bytes = static_cast<uint8_t*>(start), opened.size);
    madvise(bytes, opened.size, MADV_RANDOM);  // an expert's neighbours are of no use
#ifdef MADV_POPULATE_READ
    bulk_view_ = mmap(nullptr, opened.size, PROT_READ, MAP_SHARED, opened.descriptor, 0);
    for (int advice : {MADV_RANDOM, MADV_HUGEPAGE}) {
      if (bulk_view_ == MAP_FAILED || !madvise(bulk_view_, opened.size, advice)) continue;
      munmap(std::exchange(bulk_view_, MAP_FAILED), opened.size);
    }
#endif
    // Linux claims that every page of another user's file is in memory.
    struct stat status;
    tells_residence_ =
        !geteuid() || (!fstat(opened.descriptor, &status) && status.st_uid == geteuid());
  }

  File(const File&) = delete;

  ~File() {
    if (!bytes) return;
    guard_->start = nullptr;
    munmap(bytes, opened_.size);
    if (bulk_view_ != MAP_FAILED) munmap(bulk_view_, opened_.size);
  }

  bool has_faulted() const { return guard_->has_faulted; }

  // A file that shrank within a page reads as zeros there, with no signal.
  bool is_intact() const {
    struct stat status;
    return !has_faulted() && !fstat(opened_.descriptor, &status) &&
           status.st_size >= opened_.size && modified_ns(status) == opened_.modified_ns;
  }

  bool is_in_memory(const Span& span) const {
    if (!tells_residence_) return false;
    const auto [start, size] = pages(span);
#ifdef __APPLE__
    std::vector<char> flags((size + kPage - 1) / kPage);
#else
    std::vector<unsigned char> flags((size + kPage - 1) / kPage);
#endif
    return !mincore(start, size, flags.data()) &&
           std::all_of(flags.begin(), flags.end(), [](int flag) { return flag & 1; });
  }

  // Huge pages cost the OS a fraction of the time, but bring the span's neighbours with them.
  void read_in_bulk([[maybe_unused]] const Span& span) const {
#ifdef MADV_POPULATE_READ
    if (bulk_view_ == MAP_FAILED) return;
    const Index stop = span.start + span.size;
    for (Index at = span.start / kHugePage * kHugePage; at < stop; at += kHugePage)
      madvise(static_cast<char*>(bulk_view_) + at, kPage, MADV_POPULATE_READ);
#endif
  }

  void queue_read(const Span& span) const {
    const auto [start, size] = pages(span);
    for (Index at = 0; at < size; at += kAdvisedBytes)
      madvise(start + at, std::min(kAdvisedBytes, size - at), MADV_WILLNEED);
  }

  void wait_for(const Span& span) const {
    const auto [start, size] = pages(span);
#ifdef MADV_POPULATE_READ
    if (!madvise(start, size, MADV_POPULATE_READ)) return;
#endif
    for (Index at = 0; at < size; at += kPage) static_cast<volatile uint8_t*>(start)[at];
  }

  uint8_t* bytes = nullptr;

 private:
  std::pair<uint8_t*, Index> pages(const Span& span) const {
    return {bytes + span.start / kPage * kPage, span.size + span.start % kPage};
  }

  const Opened opened_;
  Guard* guard_ = nullptr;
  void* bulk_view_ = MAP_FAILED;
  bool tells_residence_ = false;
};

struct StoredPart {
  Span spans[3];  // data, scales and biases; empty where a format has none
  float row_scale;
  bool is_on_its_way = false;
  bool is_among_wanted = false;  // whether the experts beside it are being read too
};

}  // namespace

class Mapping {
 public:
  ~Mapping() {
    {
      std::lock_guard<std::mutex> lock(mutex);
      is_closing_ = true;
    }
    queued_.notify_all();
    for (std::thread& reader : readers_) reader.join();
  }

  void request(Index number, bool is_among_wanted) {
    StoredPart& part = parts[number];
    const auto is_in_memory = [&](const Span& span) {
      return !span.size || files[span.file].is_in_memory(span);
    };
    std::unique_lock<std::mutex> lock(mutex);
    if (part.is_on_its_way) return;
    lock.unlock();
    if (std::all_of(part.spans, part.spans + 3, is_in_memory)) return;
    lock.lock();
    part.is_on_its_way = true;
    part.is_among_wanted = is_among_wanted;
    queue_.push_back(&part);
    if (readers_.size() < kReaders) readers_.emplace_back(&Mapping::read, this);
    queued_.notify_one();
  }

  std::deque<File> files;
  std::vector<StoredPart> parts;
  std::mutex mutex;  // of the queue, and of each part's `is_on_its_way`
  std::condition_variable arrival;
  std::atomic<Index> bytes{0}, blocked_ns{0};

 private:
  void read() {
    for (std::unique_lock<std::mutex> lock(mutex);;) {
      queued_.wait(lock, [&] { return is_closing_ || !queue_.empty(); });
      if (is_closing_) return;
      StoredPart& part = *queue_.front();
      queue_.pop_front();
      const bool is_in_bulk = part.is_among_wanted;
      lock.unlock();
      if (is_in_bulk) files[part.spans[0].file].read_in_bulk(part.spans[0]);
      for (const auto step : {&File::queue_read, &File::wait_for}) {
        for (const Span& span : part.spans) {
          if (span.size) (files[span.file].*step)(span);
        }
      }
      lock.lock();
      part.is_on_its_way = false;
      arrival.notify_all();
    }
  }

  std::deque<StoredPart*> queue_;
  std::condition_variable queued_;
  std::vector<std::thread> readers_;
  bool is_closing_ = false;
};

Part MappedStack::part(Index matrix, Index number) const {
  const StoredPart& part = mapping_->parts[own_.first + matrix * own_.each + number];
  const auto start = [&](const Span& span) {
    return span.size ? mapping_->files[span.file].bytes + span.start : nullptr;
  };
  return {start(part.spans[0]), start(part.spans[1]), start(part.spans[2]), nullptr,
          part.row_scale};
}

void MappedStack::request(const std::vector<Index>& matrices) {
  for (const Parts& parts : {own_, next_}) {
    for (size_t i = 0; i < matrices.size(); ++i) {
      const bool is_among_wanted =
          i && i + 1 < matrices.size() && matrices[i + 1] - matrices[i - 1] == 2;
      for (Index number = 0; number < parts.each; ++number)
        mapping_->request(parts.first + matrices[i] * parts.each + number, is_among_wanted);
    }
  }
  for (Index matrix : matrices) {
    for (Index number = 0; number < own_.each; ++number) {
      used_.push_back(own_.first + matrix * own_.each + number);
      for (const Span& span : mapping_->parts[used_.back()].spans) mapping_->bytes += span.size;
    }
  }
}

std::vector<Index> MappedStack::arrived(std::vector<Index>& matrices) {
  const auto is_on_its_way = [&](Index matrix) {
    const StoredPart* first = &mapping_->parts[own_.first + matrix * own_.each];
    return std::any_of(first, first + own_.each, [](auto& part) { return part.is_on_its_way; });
  };
  std::unique_lock<std::mutex> lock(mapping_->mutex);
  while (std::all_of(matrices.begin(), matrices.end(), is_on_its_way)) {
    const auto began = std::chrono::steady_clock::now();
    mapping_->arrival.wait(lock);
    mapping_->blocked_ns +=
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
  }
  const auto first_here = std::stable_partition(matrices.begin(), matrices.end(), is_on_its_way);
  const std::vector<Index> here(first_here, matrices.end());
  matrices.erase(first_here, matrices.end());
  return here;
}

bool MappedStack::was_intact() const {
  std::vector<bool> is_checked(mapping_->files.size());
  for (Index number : used_) {
    for (const Span& span : mapping_->parts[number].spans) {
      if (!span.size || is_checked[span.file]) continue;
      if (!mapping_->files[span.file].is_intact()) return false;
      is_checked[span.file] = true;
    }
  }
  return true;
}

namespace {

std::mutex registry_mutex;
auto& registry = *new std::map<Index, std::shared_ptr<Mapping>>;  // its threads outlive `main`

}  // namespace

std::shared_ptr<Mapping> find_mapping(Index number) {
  std::lock_guard<std::mutex> lock(registry_mutex);
  const auto found = registry.find(number);
  return found == registry.end() ? nullptr : found->second;
}

}  // namespace fnx

using namespace fnx;

#pragma GCC visibility push(default)

// Returns the first file that cannot be mapped, or -1.
extern "C" int fnx_map(int number, int file_count, int part_count, const void* files,
                       const void* spans, const float* row_scales) {
  const auto mapping = std::make_shared<Mapping>();
  for (int i = 0; i < file_count; ++i) {
    if (!mapping->files.emplace_back(static_cast<const Opened*>(files)[i]).bytes) return i;
  }
  for (int i = 0; i < part_count; ++i) {
    const Span* own = static_cast<const Span*>(spans) + 3 * i;
    mapping->parts.push_back({{own[0], own[1], own[2]}, row_scales[i]});
  }
  std::lock_guard<std::mutex> lock(registry_mutex);
  registry[number] = mapping;
  return -1;
}

extern "C" void fnx_unmap(int number) {
  const auto last_owner = find_mapping(number);  // so that its readers are joined outside the lock
  std::lock_guard<std::mutex> lock(registry_mutex);
  registry.erase(number);
}

// Bytes read, nanoseconds blocked, and the first file that has faulted or -1.
extern "C" void fnx_mapping_status(int number, Index* status) {
  const auto mapping = find_mapping(number);
  const auto& files = mapping->files;
  const auto faulted = std::find_if(files.begin(), files.end(), std::mem_fn(&File::has_faulted));
  status[0] = mapping->bytes;
  status[1] = mapping->blocked_ns;
  status[2] = faulted == files.end() ? -1 : faulted - files.begin();
}
