#include "mappings.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "guarded_file.h"

namespace fnx {
namespace {

// They mostly sleep. Enough of them keep a disk's queue full while the first expert is multiplied.
constexpr int kReaders = 16;
constexpr Index kAdvisedBytes = 128 << 10;  // Linux may drop what one call asks for beyond this
[[maybe_unused]] constexpr Index kHugePage = 2 << 20;

// A row of Python's array.
struct Span {
  Index file, start, size;
};

class File : public GuardedFile {
 public:
  explicit File(const Opened& opened) : GuardedFile(opened) {
#ifdef MADV_POPULATE_READ
    bulk_view_ = mmap(nullptr, opened.size, PROT_READ, MAP_SHARED, opened.descriptor, 0);
    for (int advice : {MADV_RANDOM, MADV_HUGEPAGE}) {
      if (bulk_view_ == MAP_FAILED || !madvise(bulk_view_, opened.size, advice)) continue;
      munmap(std::exchange(bulk_view_, MAP_FAILED), opened.size);
    }
#endif
  }

  ~File() {
    if (bulk_view_ != MAP_FAILED) munmap(bulk_view_, opened.size);
  }

  // Huge pages cost the OS a fraction of the time, but bring the span's neighbours with them.
  void read_in_bulk([[maybe_unused]] const Span& span) const {
#ifdef MADV_POPULATE_READ
    if (bulk_view_ == MAP_FAILED) return;
    const Index stop = span.start + span.size;
    for (Index at = span.start / kHugePage * kHugePage; at < stop; at += kHugePage)
      madvise(static_cast<char*>(bulk_view_) + at, page_size(), MADV_POPULATE_READ);
#endif
  }

  void queue_read(const Span& span) const {
    const Index stop = span.start + span.size;
    for (Index at = span.start - span.start % page_size(); at < stop; at += kAdvisedBytes)
      advise(at, std::min(kAdvisedBytes, stop - at), MADV_WILLNEED);
  }

  void wait_for(const Span& span) const { populate(span.start, span.size); }

 private:
  void* bulk_view_ = MAP_FAILED;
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
      return !span.size || files[span.file].is_in_memory(span.start, span.size);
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

MatrixRows MappedStack::part(Index matrix, Index number) const {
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
