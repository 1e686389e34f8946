// The gated delta rule, for one column of a head's memory. `fnx.model.DeltaRule` is the same.
#pragma once

#include "elementary.h"
#include "sums.h"

namespace fnx::spec {

constexpr int kShortRun = 32;  // terms, here and down the columns of a token's arrays

// A key or a query times the column.
FNX_INLINE float recall(const float* probe, Strided column, Index key_width) {
  return sum_in_runs(key_width, kShortRun, Strided{probe}, column);
}

// `decay` is the `fading` of the token's log decay.
template <class V>
FNX_INLINE V delta_of(V value, V recalled, V decay, V beta) {
  return beta * (value - decay * recalled);
}

template <class V>
FNX_INLINE V remember(V memory, V decay, V key, V delta) {
  return fused(key, delta, decay * memory);
}

}  // namespace fnx::spec
