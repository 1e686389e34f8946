// Dot products of cached keys with a few heads' queries, for attention and for block scores.
#pragma once

#include "device.h"

namespace fnx::cuda {

constexpr int kHeads = 4;     // that share one read of a key
constexpr int kKeyLanes = 4;  // that share a key
constexpr int kKeys = kThreads / kKeyLanes;

constexpr __host__ __device__ int padded(int width) { return (width + 7) / 8 * 8; }

// Copies up to 4 queries to shared memory, a channel's side by side, with zeros for the rest.
FNX_DEVICE void stage_queries(const float* queries, int count, int width, float4* staged) {
  for (int i = thread(); i < padded(width); i += kThreads) {
    const auto of = [&](int head) {
      return head < count && i < width ? queries[head * width + i] : 0;
    };
    staged[i] = {of(0), of(1), of(2), of(3)};
  }
}

FNX_DEVICE void add_scaled(float4 values, float scale, float* sums) {
  sums[0] = fmaf(values.x, scale, sums[0]);
  sums[1] = fmaf(values.y, scale, sums[1]);
  sums[2] = fmaf(values.z, scale, sums[2]);
  sums[3] = fmaf(values.w, scale, sums[3]);
}

// Each four neighbouring lanes give one `row`, and get its matches. The whole warp must call it.
FNX_DEVICE void match(const float4* staged, Floats keys, Index row, int width, float* matches) {
#pragma unroll
  for (int head = 0; head < kHeads; ++head) matches[head] = 0;
  for (int column = lane() % kKeyLanes * 8; column < width; column += kKeyLanes * 8) {
    float key[8];
    keys.load_8(row, width, column, key);
#pragma unroll
    for (int i = 0; i < 8; ++i) add_scaled(staged[column + i], key[i], matches);
  }
#pragma unroll
  for (int head = 0; head < kHeads; ++head)
    matches[head] = over_lanes<kKeyLanes>(matches[head], Sum{});
}

}  // namespace fnx::cuda
