// Experts that lie in the host's pinned memory, and the card's cache of them.
//
// A product with them is four kernels: `LookUp`, `Fetch`, the product itself, and `Release`. The
// card reads its misses across the bus, so the host takes no part.
#pragma once

#include "decoding.h"

namespace fnx::cuda {

constexpr int kPlanes = 4;  // a stack's arrays, as in `MatrixRows`. What a format lacks is null.
using Count = unsigned long long;

struct Slot {
  Count last_use;
  Index holds;  // an expert's id plus 1, so that zeros are an empty slot
  FNX_FIELDS(last_use, holds)
};

// One stack of experts, and its share of the cache.
struct Pool {
  uint8_t *on_host[kPlanes], *on_card[kPlanes];
  Slot* slots;
  Count* totals;  // hits, misses and bytes, in the host's memory
  Count clock;    // the rows so far
  int slot_count;
  int users;  // products between look-up and release. Only the first may touch the slots.
  FNX_FIELDS(on_host, on_card, slots, totals, clock, slot_count, users)
};

// Programs name a model's experts by a number, so that they hold no address.
struct Directory {
  static constexpr int kEntries = 128;

  struct Entry {
    Pool* pools;
    Index number;
    FNX_FIELDS(pools, number)
  } entries[kEntries];
  FNX_FIELDS(entries)
};
static __device__ Directory directory;

struct Found {
  MatrixRows slots;
  Pool* pool;  // null if the directory lacks it
  int hits, misses;
  FNX_FIELDS(pool, hits, misses)
};

// One block gives each expert that `ids` name a place: a slot, or the complement of a place in the
// spare stack. Misses take the least recently used slots that these ids do not need, in the order
// of their ids. The rest go to the spare, which lasts for one product.
struct LookUp : Kernel {
  const int32_t *number, *ids;
  const float* x;  // unread. Without it XLA could merge the look-ups of two products.
  Found* found;
  int32_t *places, *missed;
  int stack, rows, experts;
  FNX_FIELDS(number, ids, x, found, places, missed, stack, rows, experts)

  static constexpr Count kNeeded = ~Count(0);

  struct Shared {
    uint64_t each[kWarps];
    Pool* pool;
    Count clock;
    int slot_count;
  };
  size_t shared_bytes() const {
    return sizeof(Shared) + experts * (sizeof(Count) + 2 * sizeof(int));
  }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    Count* ages = block.array<Count>(sizeof(Shared));                   // by slot
    unsigned* last_rows = reinterpret_cast<unsigned*>(ages + experts);  // by expert, counted from 1
    unsigned* victims = last_rows + experts;
    for (int i = thread(); i < experts; i += kThreads) last_rows[i] = 0;
    take_pool(shared);
    for (int i = thread(); i < rows; i += kThreads)
      if (ids[i] >= 0 && ids[i] < experts) atomicMax(last_rows + ids[i], unsigned(i + 1));
    __syncthreads();

    uint64_t hits = 0;
    for (int i = thread(); i < shared.slot_count; i += kThreads) {
      Slot& slot = shared.pool->slots[i];
      const int expert = slot.holds - 1;
      ages[i] = slot.last_use;
      if (expert < 0 || !last_rows[expert]) continue;
      places[expert] = i;
      slot.last_use = shared.clock + last_rows[expert];
      last_rows[expert] = 0;
      ages[i] = kNeeded;
      ++hits;
    }
    hits = over_block(hits, Sum{}, shared.each);
    for (int i = thread(); i < shared.slot_count; i += kThreads) {
      int older = 0;
      for (int j = 0; j < shared.slot_count; ++j)
        older += ages[j] < ages[i] || (ages[j] == ages[i] && j < i);
      victims[older] = i;
    }

    const int evictable = shared.slot_count - hits;
    int misses = 0;
    for (int first = 0; first < experts; first += kThreads) {
      const int expert = first + thread();
      const bool is_missed = expert < experts && last_rows[expert];
      const Sums sums = running_sum(is_missed, shared.each);
      const int turn = misses + sums.before;
      misses += sums.total;
      if (!is_missed) continue;
      missed[turn] = expert;
      places[expert] = turn < evictable ? victims[turn] : ~(turn - evictable);
      if (turn < evictable)
        shared.pool->slots[victims[turn]] = {shared.clock + last_rows[expert], expert + 1};
    }
    if (!thread()) found->hits = hits, found->misses = misses;
  }

  // A pool that another product has taken counts as one without slots, so nothing ever waits.
  FNX_DEVICE void take_pool(Shared& shared) const {
    if (!thread()) shared.pool = nullptr;
    __syncthreads();
    const Directory::Entry entry = directory.entries[thread() % Directory::kEntries];
    if (thread() < Directory::kEntries && entry.pools && entry.number == *number)
      shared.pool = entry.pools + stack;
    __syncthreads();
    if (thread()) return;
    Pool* pool = shared.pool;
    const bool is_own = pool && !atomicAdd(&pool->users, 1);
    __threadfence();
    *found = {{}, pool, 0, 0};
    shared.slot_count = is_own ? pool->slot_count : 0;
    if (!is_own) return;
    uint8_t* const* planes = pool->on_card;
    found->slots = {planes[0], planes[1], planes[2], reinterpret_cast<float*>(planes[3]), 1};
    shared.clock = pool->clock;
    pool->clock += rows;
  }
};

// All blocks share the copying of each miss to its place.
struct Fetch : Kernel {
  const Found* found;
  const int32_t *places, *missed;
  uint8_t* spare[kPlanes];
  Index expert_bytes[kPlanes];
  int blocks;
  FNX_FIELDS(found, places, missed, spare, expert_bytes, blocks)

  static constexpr int kInFlight = 4;  // reads by each thread, since the bus is slow to answer

  FNX_DEVICE void operator()(Block block) const {
    const Pool* pool = found->pool;
#pragma unroll 1
    for (int i = 0; i < found->misses * kPlanes; ++i) {
      const int expert = missed[i / kPlanes], place = places[expert], plane = i % kPlanes;
      const Index bytes = expert_bytes[plane];
      if (!bytes) continue;
      uint8_t* to =
          place < 0 ? spare[plane] + ~place * bytes : pool->on_card[plane] + place * bytes;
      if (!pool) {  // all ones are NaN, in values and in scales
        for (Index k = block.item(); k < bytes; k += blocks * kThreads) to[k] = 0xff;
      } else if (bytes % sizeof(uint4)) {
        move<uint8_t>(block, pool->on_host[plane] + expert * bytes, to, bytes);
      } else {
        move<uint4>(block, pool->on_host[plane] + expert * bytes, to, bytes);
      }
    }
  }

  template <class Unit>
  FNX_DEVICE void move(Block block, const uint8_t* from, uint8_t* to, Index bytes) const {
    const Index stride = Index(blocks) * kThreads * sizeof(Unit);
    for (Index first = block.item() * sizeof(Unit); first < bytes; first += kInFlight * stride) {
      Unit units[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (first + i * stride < bytes) units[i] = at<Unit>(from + first + i * stride);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (first + i * stride < bytes) at<Unit>(to + first + i * stride) = units[i];
    }
  }
};

// `product` passes through untouched, which orders this after it.
struct Release : Kernel {
  const Found* found;
  float* product;
  Index expert_bytes;
  int counts_experts;  // for only one of an expert's stacks
  FNX_FIELDS(found, product, expert_bytes, counts_experts)

  FNX_DEVICE void operator()(Block) const {
    Pool* pool = found->pool;
    if (thread() || !pool) return;
    atomicAdd(pool->totals, Count(found->hits * counts_experts));
    atomicAdd(pool->totals + 1, Count(found->misses * counts_experts));
    atomicAdd(pool->totals + 2, Count(found->misses * expert_bytes));
    __threadfence();
    atomicAdd(&pool->users, -1);
  }
};

}  // namespace fnx::cuda
