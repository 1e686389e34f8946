// Sparse attention. A block has one token, up to 4 of a key head's queries, and 256 channels.
//
// With `parts` at 1 it merges the splits as it goes. With a part for each split, the last block to
// arrive does the same merges from `partials`.
#pragma once

#include "matches.h"
#include "softmax.h"

namespace fnx::cuda {

// Caches are [batch, capacity, key_heads, width], and queries [batch, tokens, heads, width].
struct Attention : Kernel {
  const float* queries;
  Floats keys, values;
  const int32_t *blocks, *positions;
  float *out, *partials;
  int tokens, heads, key_heads, width, capacity, block_size, budget, parts;
  float scale;
  FNX_FIELDS(queries, keys, values, blocks, positions, out, partials, tokens, heads, key_heads,
             width, capacity, block_size, budget, parts, scale)

  static constexpr int kPartial = 2 + kThreads;  // a peak, a mass and the totals

  struct Shared {
    Split split;
    Index rows[kKeys];
  };
  size_t shared_bytes() const {
    return sizeof(Shared) + kQueries * query_pitch(width) * sizeof(float);
  }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    float* staged = block.array<float>(sizeof(Shared));
    const int sharing = heads / key_heads, groups = pieces(sharing, kQueries);
    const int slices = pieces(width, kThreads), part = block.number % parts;
    const int task = block.number / parts, channel = task % slices * kThreads + thread();
    const int group = task / slices % groups, key_head = task / slices / groups % key_heads;
    const Index token = task / slices / groups / key_heads;
    const Index first_head = token * heads + key_head * sharing + group * kQueries;
    const int head_count = min(kQueries, sharing - group * kQueries);
    const int position = max(positions[token], 0);
    const spec::Visible visible(blocks + token * budget, block_size, budget, position);
    const int splits = pieces(visible.count, kKeys);
    if (part >= splits) return;

    stage_queries(queries + first_head * width, head_count, width, staged);
    Softmax merged[kQueries];
    for (int split = part; split < splits; split += parts) {
      const int count = min(kKeys, int(visible.count) - split * kKeys);
      const int key = thread() / kQueries, query = thread() % kQueries;
      __syncthreads();
      if (key < count) {
        const int slot = clamp(visible.slot(split * kKeys + key), 0, min(position, capacity - 1));
        const Index row = (token / tokens * capacity + slot) * key_heads + key_head;
        const float* own = staged + min(query, head_count - 1) * query_pitch(width);
        shared.split.keys[key].by_query[query] = match(own, keys, row, width) * scale;
        if (!query) shared.rows[key] = row;
      }
      __syncthreads();
      if (warp() < kQueries) shared.split.weigh(warp(), count);
      __syncthreads();
      Softmax own[kQueries];
      const auto value = [&](int n) { return values[shared.rows[n] * width + channel]; };
      if (channel < width) shared.split.sum(count, value, own);
#pragma unroll
      for (int head = 0; head < kQueries; ++head)
        parts == 1 ? merged[head].merge(own[head]) : store(own[head], block.number, head);
    }
    if (parts > 1) {
      if (!block.is_last(block.number - part, splits)) return;
      for (int split = 0; split < splits; ++split) {
#pragma unroll
        for (int head = 0; head < kQueries; ++head)
          merged[head].merge(load(block.number - part + split, head));
      }
    }
#pragma unroll
    for (int head = 0; head < kQueries; ++head) {
      if (head < head_count && channel < width)
        out[(first_head + head) * width + channel] = merged[head].total / merged[head].mass;
    }
  }

  FNX_DEVICE void store(Softmax own, Index owner, int head) const {
    float* partial = partials + (owner * kQueries + head) * kPartial;
    if (!thread()) partial[0] = own.peak, partial[1] = own.mass;
    partial[2 + thread()] = own.total;
  }

  FNX_DEVICE Softmax load(Index owner, int head) const {
    const float* partial = partials + (owner * kQueries + head) * kPartial;
    return {__ldcg(partial), __ldcg(partial + 1), __ldcg(partial + 2 + thread())};
  }
};

}  // namespace fnx::cuda
