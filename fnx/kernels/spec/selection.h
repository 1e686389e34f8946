// The score of a block of keys. The best by `rank_of` are read.
#pragma once

#include "attention.h"

namespace fnx::spec {

// `match(h)` is the `interleaved_sum` of head h's query and the block's pooled key. A subnormal
// score is 0, since XLA, which ranks a selector's scores, cannot tell them apart.
template <class Match>
FNX_INLINE float block_score(Index heads, float scale, const Match& match) {
  float sum = 0;
  for (Index h = 0; h < heads; ++h) {
    const float own = match(h);
    sum += own > 0 ? own : 0;
  }
  return sum * scale >= kLeastNormal ? sum * scale : 0;
}

}  // namespace fnx::spec
