// Finding the best few of many scores without sorting. All sums here are of integers, so the order
// in which threads arrive changes nothing.
#pragma once

#include "device.h"

namespace fnx::cuda {

using spec::id_of;
using spec::Rank;
using spec::rank_of;
using spec::score_of;

struct Tally {
  static constexpr int kBuckets = 256;

  uint64_t each[kLanes], above;
  // A 64-bit atomic sum in shared memory would be a loop of retries.
  uint32_t low[kBuckets], high[kBuckets], counts[kBuckets];
  int found, is_settled;

  FNX_DEVICE void add(int bucket, uint64_t weight) {
    const uint32_t before = atomicAdd(low + bucket, uint32_t(weight));
    const uint32_t carried = (weight >> 32) + (before + uint32_t(weight) < before);
    if (carried) atomicAdd(high + bucket, carried);
    atomicAdd(counts + bucket, 1u);
  }
};

// A floor that just those items reach above which there is less weight than `wanted`.
// each(take) calls take(rank, weight) for this thread's items, whose weights add up to `wanted` or
// more. Each pass settles one byte of the floor.
template <class Each>
FNX_DEVICE Rank floor_for(uint64_t wanted, Tally& tally, const Each& each) {
  Rank floor = 0;
  for (int shift = 56;; shift -= 8) {
    const int own = Tally::kBuckets - 1 - thread();
    if (own >= 0) tally.low[own] = tally.high[own] = tally.counts[own] = 0;
    __syncthreads();
    each([&](Rank rank, uint64_t weight) {
      if ((rank ^ floor) >> shift >> 8 == 0) tally.add(rank >> shift & 255, weight);
    });
    __syncthreads();
    const uint64_t weight = own >= 0 ? uint64_t(tally.high[own]) << 32 | tally.low[own] : 0;
    const uint64_t above = running_sum(weight, tally.each).before;
    if (above < wanted && wanted <= above + weight) {
      tally.found = own;
      tally.above = above;
      tally.is_settled = tally.counts[own] == 1 || above + weight == wanted;
    }
    __syncthreads();
    floor |= Rank(tally.found) << shift;
    wanted -= tally.above;
    if (tally.is_settled || !shift) return floor;
  }
}

}  // namespace fnx::cuda
