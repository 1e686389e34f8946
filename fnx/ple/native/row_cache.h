// Undecoded rows in memory. It drops the same rows as `../row_cache.py`, which explains it.
#pragma once

#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

#include "../../ops/vocabulary.h"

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
  explicit RowCache(const CacheArrays& arrays) : CacheArrays(arrays) {}

  // Fills the records of the rows that it holds, and leaves the others in `rows`.
  void find(std::vector<Row>& rows) {
    if (!sets) return;
    const std::vector<Index> own_sets = sets_of(rows);
    std::vector<Copy> copies;
    std::lock_guard<std::mutex> lock(mutex_);
    ++clock_;
    size_t missed = 0;
    for (size_t i = 0; i < own_sets.size(); ++i) {
      if (i + kAhead < own_sets.size()) prefetch_set(own_sets[i + kAhead]);
      const Index set = own_sets[i];
      const Index way = way_of(set, rows[i].id);
      if (way == ways) {
        rows[missed++] = rows[i];
        continue;
      }
      last_use[set * ways + way] = clock_;
      copies.push_back({record(set, way), rows[i].record});
    }
    rows.resize(missed);
    for (size_t i = 0; i < copies.size(); ++i) {
      if (i + kAhead < copies.size()) prefetch(copies[i + kAhead].slot, record_bytes);
      std::memcpy(copies[i].record, copies[i].slot, record_bytes);
    }
  }

  // Takes distinct rows. Where too many share a set, the later ones stay.
  void add(const std::vector<Row>& rows) {
    if (!sets) return;
    const std::vector<Index> own_sets = sets_of(rows);
    std::vector<Copy> copies(rows.size());
    std::lock_guard<std::mutex> lock(mutex_);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i + kAhead < rows.size()) prefetch_set(own_sets[i + kAhead]);
      const Index set = own_sets[i];
      Index* uses = last_use + set * ways;
      Index way = way_of(set, rows[i].id);  // another thread may have added it
      if (way == ways) way = std::min_element(uses, uses + ways) - uses;
      tags[set * ways + way] = rows[i].id;
      uses[way] = ++clock_;
      copies[i] = {record(set, way), rows[i].record};
    }
    for (size_t i = 0; i < copies.size(); ++i) {
      if (i + kAhead < copies.size()) prefetch(copies[i + kAhead].slot, record_bytes);
      std::memcpy(copies[i].slot, copies[i].record, record_bytes);
    }
  }

  // A thread that stayed with the parent may have been half way through a write.
  void renew_after_fork() {
    if (!mutex_.try_lock()) std::fill_n(tags, sets * ways, -1);
    new (&mutex_) std::mutex;
  }

 private:
  struct Copy {
    uint8_t *slot, *record;
  };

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

  std::mutex mutex_;
  Index clock_ = 0;
};

}  // namespace fnx::table
