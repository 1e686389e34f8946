// Sparse attention. A token's keys are cut into splits of 64, whose softmaxes are merged in order.
//
// A block has one token and up to 4 of a key head's queries. With `parts` at 1 it merges as it
// goes. With a part for each split, the last block to arrive does the same merges from `partials`.
#pragma once

#include "matches.h"

namespace fnx::cuda {

// One channel of a softmax's weighted sum, before the division.
struct Softmax {
  float peak, mass, total;

  FNX_DEVICE void merge(Softmax next) {
    const float highest = larger(peak, next.peak);
    const float own = expf(peak - highest), other = expf(next.peak - highest);
    *this = {highest, fmaf(next.mass, other, mass * own), fmaf(next.total, other, total * own)};
  }
};

// Caches are [batch, capacity, key_heads, width], and queries [batch, tokens, heads, width].
// Each block has 256 of the output's channels.
struct Attention : Kernel {
  const float* queries;
  Floats keys, values;
  const int32_t *blocks, *positions;
  float *out, *partials;
  int tokens, heads, key_heads, width, capacity, block_size, budget, parts;
  float scale;

  static constexpr int kPartial = kHeads * (2 + kThreads);  // peaks, masses and totals

  struct Shared {
    float4 weights[kKeys];
    Index rows[kKeys];
    float peaks[kHeads], masses[kHeads];
  };
  size_t shared_bytes() const { return sizeof(Shared) + padded(width) * sizeof(float4); }

  // The keys that a token sees: those of its blocks, and then those of its own open block.
  struct Visible {
    const int32_t* blocks;
    int position, open_start, in_blocks, count;
  };

  FNX_DEVICE Visible visible_to(Index token) const {
    const int position = max(positions[token], 0);
    const int open_start = (position + 1) / block_size * block_size;
    const int in_blocks = min(open_start, budget * block_size);
    return {blocks + token * budget, position, open_start, in_blocks,
            in_blocks + position + 1 - open_start};
  }

  FNX_DEVICE int slot(const Visible& visible, int n) const {
    const int found = n < visible.in_blocks
                          ? visible.blocks[n / block_size] * block_size + n % block_size
                          : visible.open_start + n - visible.in_blocks;
    return clamp(found, 0, min(visible.position, capacity - 1));
  }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    float4* staged = reinterpret_cast<float4*>(&shared + 1);
    const int sharing = heads / key_heads, groups = pieces(sharing, kHeads);
    const int slices = pieces(width, kThreads), part = blockIdx.x % parts;
    const int task = blockIdx.x / parts, channel = task % slices * kThreads + thread();
    const int group = task / slices % groups, key_head = task / slices / groups % key_heads;
    const Index token = task / slices / groups / key_heads;
    const Index first_head = token * heads + key_head * sharing + group * kHeads;
    const int head_count = min(kHeads, sharing - group * kHeads);
    const Visible visible = visible_to(token);
    const int splits = pieces(visible.count, kKeys);
    if (part >= splits) return;

    stage_queries(queries + first_head * width, head_count, width, staged);
    Softmax merged[kHeads];
#pragma unroll
    for (Softmax& each : merged) each = {-INFINITY, 0, 0};
    for (int split = part; split < splits; split += parts) {
      const int count = min(kKeys, visible.count - split * kKeys);
      const int own_slot = slot(visible, split * kKeys + min(thread() / kKeyLanes, count - 1));
      weigh((token / tokens * capacity + own_slot) * key_heads + key_head, count, shared, staged);
      float totals[kHeads] = {};
      if (channel < width) {
#pragma unroll 8
        for (int n = 0; n < count; ++n)
          add_scaled(shared.weights[n], values[shared.rows[n] * width + channel], totals);
      }
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        const Softmax own = {shared.peaks[head], shared.masses[head], totals[head]};
        parts == 1 ? merged[head].merge(own) : store(own, blockIdx.x, head);
      }
    }
    if (parts > 1) {
      if (!block.is_last(blockIdx.x - part, splits)) return;
      for (int split = 0; split < splits; ++split) {
#pragma unroll
        for (int head = 0; head < kHeads; ++head)
          merged[head].merge(load(blockIdx.x - part + split, head));
      }
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head < head_count && channel < width)
        out[(first_head + head) * width + channel] = merged[head].total / merged[head].mass;
    }
  }

  // Leaves one split's weights, rows, peaks and masses in shared memory.
  FNX_DEVICE void weigh(Index row, int count, Shared& shared, const float4* staged) const {
    __syncthreads();
    float scores[kHeads];
    match(staged, keys, row, width, scores);
    if (thread() % kKeyLanes == 0) {
      shared.rows[thread() / kKeyLanes] = row;
      shared.weights[thread() / kKeyLanes] = {scores[0], scores[1], scores[2], scores[3]};
    }
    __syncthreads();
    if (warp() < kHeads) {
      float* first = &shared.weights[lane()].x + warp();
      float* second = &shared.weights[lane() + kLanes].x + warp();
      const float a = lane() < count ? *first * scale : -INFINITY;
      const float b = lane() + kLanes < count ? *second * scale : -INFINITY;
      const float peak = over_lanes(larger(a, b), Largest{});
      *first = expf(a - peak);
      *second = expf(b - peak);
      const float mass = over_lanes(*first + *second, Sum{});
      if (!lane()) shared.peaks[warp()] = peak, shared.masses[warp()] = mass;
    }
    __syncthreads();
  }

  FNX_DEVICE void store(Softmax own, Index owner, int head) const {
    float* partial = partials + owner * kPartial + head * (2 + kThreads);
    if (!thread()) partial[0] = own.peak, partial[1] = own.mass;
    partial[2 + thread()] = own.total;
  }

  FNX_DEVICE Softmax load(Index owner, int head) const {
    const float* partial = partials + owner * kPartial + head * (2 + kThreads);
    return {__ldcg(partial), __ldcg(partial + 1), __ldcg(partial + 2 + thread())};
  }
};

}  // namespace fnx::cuda
