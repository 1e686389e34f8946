// Undecoded rows in memory. A row belongs to one set of a few slots, and replaces the least
// recently used of them.
#pragma once

#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "workers.h"

namespace fnx::table {

// Nearly every access misses the processor's caches, so loops ask for memory this many rows early.
constexpr size_t kAhead = 12;

inline void prefetch(const void* start, Index size) {
  const char* bytes = static_cast<const char*>(start);
  for (Index at = 0; at < size; at += 64) __builtin_prefetch(bytes + at);
  __builtin_prefetch(bytes + size - 1);
}

struct Row {
  Index id;
  uint8_t* record;
};

// The arrays of a Python `RowCache`.
struct CacheArrays {
  Index sets, ways, record_bytes;
  Index *tags, *last_use;  // [sets, ways]
  uint8_t* records;        // [ways, sets, record_bytes]
};

class RowCache : CacheArrays {
 public:
  RowCache(const CacheArrays& arrays, Workers& workers) : CacheArrays(arrays), workers_(workers) {}

  // Takes distinct rows. Fills the records of those that it holds, and leaves the others in `rows`.
  void find(std::vector<Row>& rows) {
    if (!sets) return;
    const std::vector<Index> own_sets = sets_of(rows);
    std::vector<const uint8_t*> slots(rows.size());
    std::lock_guard<std::mutex> lock(mutex_);
    ++clock_;
    workers_.share(rows.size(), [&](Index first, Index stop) {
      for (Index i = first; i < stop; ++i) {
        if (i + Index(kAhead) < stop) prefetch_set(own_sets[i + kAhead]);
        const Index set = own_sets[i];
        const Index way = way_of(set, rows[i].id);
        if (way == ways) continue;
        last_use[set * ways + way] = clock_;
        prefetch(slots[i] = record(set, way), record_bytes);
      }
      for (Index i = first; i < stop; ++i) {
        if (slots[i]) std::memcpy(std::exchange(rows[i].record, nullptr), slots[i], record_bytes);
      }
    });
    const auto is_filled = [](const Row& row) { return !row.record; };
    rows.erase(std::remove_if(rows.begin(), rows.end(), is_filled), rows.end());
  }

  // Takes distinct rows. Where too many share a set, the later ones stay.
  void add(const std::vector<Row>& rows) {
    if (!sets) return;
    const std::vector<Index> own_sets = sets_of(rows);
    std::vector<Index> own_ways(rows.size());
    std::lock_guard<std::mutex> lock(mutex_);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i + kAhead < rows.size()) prefetch_set(own_sets[i + kAhead]);
      const Index set = own_sets[i];
      Index* uses = last_use + set * ways;
      Index way = way_of(set, rows[i].id);  // another thread may have added it
      if (way == ways) way = std::min_element(uses, uses + ways) - uses;
      tags[set * ways + way] = rows[i].id;
      uses[way] = ++clock_;
      own_ways[i] = way;
    }
    const auto slot = [&](Index i) { return record(own_sets[i], own_ways[i]); };
    workers_.share(rows.size(), [&](Index first, Index stop) {
      for (Index i = first; i < stop; ++i) {
        if (i + Index(kAhead) < stop) prefetch(slot(i + kAhead), record_bytes);
        const bool has_stayed = tags[own_sets[i] * ways + own_ways[i]] == rows[i].id;
        if (has_stayed) std::memcpy(slot(i), rows[i].record, record_bytes);
      }
    });
  }

  // A thread that stayed with the parent may have been half way through a write.
  void renew_after_fork() {
    if (!mutex_.try_lock()) std::fill_n(tags, sets * ways, -1);
    new (&mutex_) std::mutex;
  }

 private:
  std::vector<Index> sets_of(const std::vector<Row>& rows) const {
    std::vector<Index> found(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      const bool fits_32_bits = !((rows[i].id | sets) >> 32);  // which divide several times as fast
      found[i] = fits_32_bits ? uint32_t(rows[i].id) % uint32_t(sets) : rows[i].id % sets;
    }
    return found;
  }

  // `ways` if the set lacks that row.
  Index way_of(Index set, Index id) const {
    const Index* own = tags + set * ways;
    return std::find(own, own + ways, id) - own;
  }

  uint8_t* record(Index set, Index way) const {
    return records + (way * sets + set) * record_bytes;
  }

  void prefetch_set(Index set) const {
    prefetch(tags + set * ways, ways * sizeof(Index));
    prefetch(last_use + set * ways, ways * sizeof(Index));
  }

  Workers& workers_;
  std::mutex mutex_;
  Index clock_ = 0;
};

}  // namespace fnx::table
