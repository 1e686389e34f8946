// Block scores and their top-k. A top-k is exact, so how the blocks are shared out changes nothing.
#pragma once

#include "../spec/selection.h"
#include "matches.h"
#include "ranks.h"

namespace fnx::cuda {

// Pooled keys are [batch, blocks, width], and queries [batch, tokens, heads, width].
// Each of a token's `parts` scans a range, and the last to arrive merges their `partials`.
struct SelectBlocks : Kernel {
  const float* queries;
  Floats pooled;
  const int32_t* positions;
  int32_t* out;
  Rank* partials;
  int tokens, heads, width, blocks, block_size, budget, parts, room;
  float scale;
  FNX_FIELDS(queries, pooled, positions, out, partials, tokens, heads, width, blocks, block_size,
             budget, parts, room, scale)

  FNX_ANYWHERE size_t staged_bytes() const { return heads * query_pitch(width) * sizeof(float); }
  size_t shared_bytes() const { return staged_bytes() + sizeof(Tally) + room * sizeof(Rank); }

  // The best so far, in position order, and the candidates after them.
  struct Best {
    Tally& tally;
    Rank* ranks;
    int count;

    FNX_DEVICE void keep(int budget) {
      __syncthreads();
      if (count <= budget) return;
      const Rank floor = floor_for(budget, tally, [&](const auto& take) {
        for (int i = thread(); i < count; i += kThreads) take(ranks[i], 1);
      });
      for (int first = 0, kept = 0; first < count; first += kThreads) {
        const bool is_kept = first + thread() < count && ranks[first + thread()] >= floor;
        const Rank own = is_kept ? ranks[first + thread()] : 0;
        const Sums sums = running_sum(is_kept, tally.each);
        if (is_kept) ranks[kept + sums.before] = own;
        kept += sums.total;
      }
      count = budget;
      __syncthreads();
    }
  };

  FNX_DEVICE void operator()(Block block) const {
    const Index token = block.number / parts;
    const int part = block.number % parts;
    const int finished = min((positions[token] + 1) / block_size, blocks);
    if (finished <= budget) {
      for (int i = thread(); !part && i < budget; i += kThreads) out[token * budget + i] = i;
      return;
    }
    const int span = max(pieces(finished, parts), budget), used = pieces(finished, span);
    if (part >= used) return;

    float* staged = block.array<float>(0);
    stage_queries(queries + token * heads * width, heads, width, staged);
    Tally* tally = block.array<Tally>(staged_bytes());
    Best best = {*tally, reinterpret_cast<Rank*>(tally + 1), 0};
    __syncthreads();
    scan(token, part * span, min((part + 1) * span, finished), staged, best);
    if (used > 1) {
      for (int i = thread(); i < best.count; i += kThreads)
        partials[Index(block.number) * budget + i] = best.ranks[i];
      if (!block.is_last(block.number - part, used)) return;
      best.count = 0;
      for (int other = 0; other < used; ++other) {
        const int count = min(budget, finished - other * span);
        if (best.count + count > room) best.keep(budget);
        for (int i = thread(); i < count; i += kThreads)
          best.ranks[best.count + i] = __ldcg(partials + (token * parts + other) * budget + i);
        best.count += count;
      }
      best.keep(budget);
    }
    for (int i = thread(); i < budget; i += kThreads)
      out[token * budget + i] = id_of(best.ranks[i]);
  }

  // A thread scores one block of keys at a time.
  FNX_DEVICE void scan(Index token, int begin, int end, const float* staged, Best& best) const {
    for (int first = begin; first < end; first += kThreads) {
      if (best.count + kThreads > room) best.keep(budget);
      if (const int id = first + thread(); id < end) {
        const auto of_head = [&](int head) {
          return match(staged + head * query_pitch(width), pooled, token / tokens * blocks + id,
                       width);
        };
        best.ranks[best.count + thread()] = rank_of(spec::block_score(heads, scale, of_head), id);
      }
      best.count += min(kThreads, end - first);
    }
    best.keep(budget);
  }
};

}  // namespace fnx::cuda
