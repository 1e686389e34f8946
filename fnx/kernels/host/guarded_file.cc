#include "guarded_file.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

namespace fnx {

// Touching a page that a file has lost raises SIGBUS. The handler swaps that file's whole mapping
// for zeros and marks it, so that the reader can go on and then see the mark.
struct Guard {
  std::atomic<uint8_t*> start{nullptr};
  std::atomic<Index> size{0};
  std::atomic<bool> has_faulted{false};
  Guard* next = nullptr;
};

namespace {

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

#ifdef __APPLE__
using ResidenceFlag = char;
#else
using ResidenceFlag = unsigned char;
#endif

}  // namespace

Index page_size() {
  static const Index size = sysconf(_SC_PAGESIZE);
  return size;
}

GuardedFile::GuardedFile(const Opened& opened) : opened(opened) {
  void* start = mmap(nullptr, opened.size, PROT_READ, MAP_SHARED, opened.descriptor, 0);
  if (start == MAP_FAILED) return;
  bytes = static_cast<uint8_t*>(start);
  guard_ = guard(bytes, opened.size);
  advise(0, opened.size, MADV_RANDOM);  // the neighbours of an expert or a row are of no use
  // Linux claims that every page of another user's file is in memory.
  struct stat status;
  tells_residence_ =
      !geteuid() || (!fstat(opened.descriptor, &status) && status.st_uid == geteuid());
}

GuardedFile::~GuardedFile() {
  if (!bytes) return;
  guard_->start = nullptr;
  munmap(bytes, opened.size);
}

bool GuardedFile::has_faulted() const { return guard_ && guard_->has_faulted; }

bool GuardedFile::is_unchanged() const {
  struct stat status;
  return !fstat(opened.descriptor, &status) && status.st_size >= opened.size &&
         modified_ns(status) == opened.modified_ns;
}

std::vector<unsigned char> GuardedFile::residence(Index start, Index size) const {
  const Index before = start % page_size();
  std::vector<unsigned char> flags((before + size + page_size() - 1) / page_size());
  const bool is_told = tells_residence_ && !mincore(bytes + start - before, before + size,
                                                    reinterpret_cast<ResidenceFlag*>(flags.data()));
  for (unsigned char& flag : flags) flag &= is_told;
  return flags;
}

bool GuardedFile::is_in_memory(Index start, Index size) const {
  const std::vector<unsigned char> flags = residence(start, size);
  return std::all_of(flags.begin(), flags.end(), [](bool is_held) { return is_held; });
}

void GuardedFile::advise(Index start, Index size, int advice) const {
  const Index before = start % page_size();
  madvise(bytes + start - before, before + size, advice);
}

void GuardedFile::populate(Index start, Index size) const {
  const Index before = start % page_size();
#ifdef MADV_POPULATE_READ
  if (!madvise(bytes + start - before, before + size, MADV_POPULATE_READ)) return;
#endif
  for (Index at = start - before; at < start + size; at += page_size())
    static_cast<volatile uint8_t*>(bytes)[at];
}

}  // namespace fnx
