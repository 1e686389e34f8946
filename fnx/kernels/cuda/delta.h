// The gated delta rule, token by token, for prefill and decoding alike.
// Arrays are [batch, tokens, heads, ...], and memories [batch, heads, key_width, value_width].
#pragma once

#include "device.h"

namespace fnx::cuda {

// The forward pass and the commit both write with this, so they round alike.
FNX_DEVICE float written(float memory, float decay, float key, float delta) {
  return fmaf(key, delta, decay * memory);
}

// A block keeps 32 columns of one head's memory in shared memory. A lane has a column, and a warp
// every eighth row.
struct DeltaRule : Kernel {
  const float *memory, *queries, *keys, *values, *log_decays, *betas;
  float *outputs, *deltas;
  int tokens, heads, key_width, value_width;

  static constexpr int kStaged = kWarps;  // tokens that are read from device memory together

  struct Shared {
    float values[kStaged][kLanes], decays[kStaged], betas[kStaged], overlaps[kStaged];
    // Each warp's share of key @ M and of query @ M. Tokens alternate, which saves a barrier.
    float2 recalled[2][kWarps][kLanes];
  };
  size_t shared_bytes() const {
    return sizeof(Shared) + key_width * (kLanes + 2 * kStaged) * sizeof(float);
  }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    float2* staged = reinterpret_cast<float2*>(&shared + 1);  // keys with their queries
    float* own = reinterpret_cast<float*>(staged + kStaged * key_width) + lane();
    const int slices = pieces(value_width, kLanes), column = blockIdx.x % slices * kLanes + lane();
    const Index head = blockIdx.x / slices;  // counted through the batch
    const bool is_real = column < value_width;
    const auto place = [&](int token) {
      return (head / heads * tokens + token) * heads + head % heads;
    };

    for (int k = warp(); k < key_width; k += kWarps)
      own[k * kLanes] = is_real ? memory[(head * key_width + k) * value_width + column] : 0;
    for (int first = 0; first < tokens; first += kStaged) {
      __syncthreads();
      if (first + warp() < tokens) stage(place(first + warp()), column, shared, staged);
      __syncthreads();
      for (int t = 0; t < min(kStaged, tokens - first); ++t) {
        const float2* pairs = staged + t * key_width;
        float2 share = {0, 0};
        for (int k = warp(); k < key_width; k += kWarps) {
          share.x = fmaf(pairs[k].x, own[k * kLanes], share.x);
          share.y = fmaf(pairs[k].y, own[k * kLanes], share.y);
        }
        shared.recalled[t % 2][warp()][lane()] = share;
        __syncthreads();
        float by_key = 0, by_query = 0;
        for (const auto& shares : shared.recalled[t % 2]) {
          by_key += shares[lane()].x;
          by_query += shares[lane()].y;
        }
        const float decay = shared.decays[t];
        const float delta = shared.betas[t] * (shared.values[t][lane()] - decay * by_key);
        if (is_real && !warp()) {
          const Index i = place(first + t) * value_width + column;
          deltas[i] = delta;
          outputs[i] = fmaf(shared.overlaps[t], delta, decay * by_query);
        }
        for (int k = warp(); k < key_width; k += kWarps)
          own[k * kLanes] = written(own[k * kLanes], decay, pairs[k].x, delta);
      }
    }
  }

  // Each warp reads one token.
  FNX_DEVICE void stage(Index place, int column, Shared& shared, float2* staged) const {
    float overlap = 0;
    for (int k = lane(); k < key_width; k += kLanes) {
      const float2 pair = {keys[place * key_width + k], queries[place * key_width + k]};
      staged[warp() * key_width + k] = pair;
      overlap = fmaf(pair.x, pair.y, overlap);
    }
    overlap = over_lanes(overlap, Sum{});
    shared.values[warp()][lane()] = column < value_width ? values[place * value_width + column] : 0;
    if (lane()) return;
    shared.overlaps[warp()] = overlap;
    shared.decays[warp()] = expf(log_decays[place]);
    shared.betas[warp()] = betas[place];
  }
};

// In place. A thread has 8 rows of one column.
struct AdvanceMemory : Kernel {
  float* memory;
  const float *keys, *deltas, *log_decays;
  const int32_t *starts, *stops;
  int batch, tokens, heads, key_width, value_width;

  static constexpr int kRows = 8;

  FNX_DEVICE void operator()(Block) const {
    const int groups = pieces(key_width, kRows), column = item() % value_width;
    const int first = item() / value_width % groups * kRows, count = min(kRows, key_width - first);
    const Index head = item() / value_width / groups, row = head / heads;
    if (row >= batch) return;
    float* cells = memory + (head * key_width + first) * value_width + column;
    float own[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) own[k] = k < count ? cells[k * value_width] : 0;
    for (int t = max(starts[row], 0); t < min(stops[row], tokens); ++t) {
      const Index place = (row * tokens + t) * heads + head % heads;
      const float decay = expf(log_decays[place]), delta = deltas[place * value_width + column];
      float key[kRows];
      Floats{keys, Float::kF32}.load_8(place, key_width, first, key);
#pragma unroll
      for (int k = 0; k < kRows; ++k) own[k] = written(own[k], decay, key[k], delta);
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k)
      if (k < count) cells[k * value_width] = own[k];
  }
};

}  // namespace fnx::cuda
