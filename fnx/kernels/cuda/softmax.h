// The pieces of `spec::attend`, for four queries that share their keys.
#pragma once

#include "../spec/attention.h"
#include "device.h"

namespace fnx::cuda {

constexpr int kQueries = 4, kKeys = spec::kSplitKeys;

// One channel of a softmax's weighted sum, before the division.
struct Softmax {
  float peak = -INFINITY, mass = 0, total = 0;

  FNX_DEVICE void merge(Softmax next) {
    const spec::Merge<float> merged(peak, next.peak);
    *this = {merged.peak, merged(mass, next.mass), merged(total, next.total)};
  }
};

// One split of the keys, in shared memory.
struct Split {
  struct alignas(16) Key {
    float by_query[kQueries];  // first its scores, and then its weights
  };
  Key keys[kKeys];
  float peaks[kQueries];

  // A warp turns one query's scores into weights.
  FNX_DEVICE void weigh(int query, int count) {
    float &first = keys[lane()].by_query[query], &second = keys[lane() + kLanes].by_query[query];
    const float a = lane() < count ? first : -INFINITY;
    const float b = lane() + kLanes < count ? second : -INFINITY;
    const float peak = over_lanes(larger(a, b), Largest{});
    first = spec::fading(a - peak);
    second = spec::fading(b - peak);
    if (!lane()) peaks[query] = peak;
  }

  // `value(n)` is one channel of key n's value.
  template <class Value>
  FNX_DEVICE void sum(int count, const Value& value, Softmax (&out)[kQueries]) const {
#pragma unroll 8
    for (int n = 0; n < count; ++n) {
      const Key key = keys[n];
      const float channel = value(n);
#pragma unroll
      for (int query = 0; query < kQueries; ++query) {
        out[query].mass += key.by_query[query];
        out[query].total = spec::fused(key.by_query[query], channel, out[query].total);
      }
    }
#pragma unroll
    for (int query = 0; query < kQueries; ++query)
      out[query] = {peaks[query], out[query].mass, 0.f + out[query].total};
  }
};

}  // namespace fnx::cuda
