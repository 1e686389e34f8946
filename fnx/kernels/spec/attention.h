// Attention: a softmax over each split of the keys, and the splits merged in order.
#pragma once

#include "elementary.h"
#include "sums.h"

namespace fnx::spec {

constexpr int kSplitKeys = 64;

FNX_INLINE float score_scale(Index width) { return float(1 / sqrt(double(width))); }

// Joins sums that are relative to different peaks.
template <class V>
struct Merge {
  V peak, of_earlier, of_split;

  FNX_INLINE Merge(V earlier, V split)
      : peak(split > earlier ? split : earlier),
        of_earlier(fading(earlier - peak)),
        of_split(fading(split - peak)) {}

  FNX_INLINE V operator()(V earlier, V split) const {
    return fused(split, of_split, earlier * of_earlier);
  }
};

// One query's output. `score(n)` is that of key n, and `value(n, k)` a channel of its value.
template <class Score, class Value>
FNX_INLINE void attend(Index count, Index width, const Score& score, const Value& value,
                       float* out) {
  float peak = -INFINITY, mass = 0;
  for (Index k = 0; k < width; ++k) out[k] = 0;
  for (Index first = 0; first < count; first += kSplitKeys) {
    const Index size = count - first < kSplitKeys ? count - first : kSplitKeys;
    float weights[kSplitKeys], own_peak = -INFINITY, own_mass = 0;
    for (Index n = 0; n < size; ++n) own_peak = larger(own_peak, weights[n] = score(first + n));
    for (Index n = 0; n < size; ++n) own_mass += weights[n] = fading(weights[n] - own_peak);
    const Merge<float> merge(peak, own_peak);
    for (Index k = 0; k < width; ++k) {
      const auto channel = [&](Index n) { return value(first + n, k); };
      out[k] = merge(out[k], sum_in_runs(size, kSplitKeys, Strided{weights}, channel));
    }
    mass = merge(mass, own_mass);
    peak = merge.peak;
  }
  for (Index k = 0; k < width; ++k) out[k] /= mass;
}

template <class Key>
FNX_INLINE float sparse_score(const float* query, const Key& key, Index width) {
  return interleaved_sum(width, Strided{query}, key) * score_scale(width);
}

// In the vision tower each query has a lane, so a score is one chain.
FNX_INLINE float dense_score(const float* query, const float* key, Index width) {
  const float scale = score_scale(width);
  return sum_in_runs(
      width, width, [&](Index k) { return query[k] * scale; }, Strided{key});
}

// The keys that a token reads, in position order: its selected blocks, and then its own open one.
struct Visible {
  const int32_t* blocks;
  Index block, open, in_blocks, count;

  FNX_INLINE Visible(const int32_t* blocks, Index block, Index budget, Index position)
      : blocks(blocks),
        block(block),
        open((position + 1) / block * block),
        in_blocks(open < budget * block ? open : budget * block),
        count(in_blocks + position + 1 - open) {}

  FNX_INLINE Index slot(Index n) const {
    return n < in_blocks ? blocks[n / block] * block + n % block : open + n - in_blocks;
  }
};

}  // namespace fnx::spec
