// The two orders in which products are summed. `a(k)` and `b(k)` are the factors of term k.
#pragma once

#include "lanes.h"

namespace fnx::spec {

constexpr int kChains = 16;

// Adds the upper half of the chains to the lower, until one is left. Adding 0 last turns -0 into 0,
// so that padding with zeros changes no bit.
template <int Count, class V>
FNX_INLINE V folded(const V* chains) {
  if constexpr (Count == 1) {
    return chains[0] + 0.f;
  } else {
    V halves[Count / 2];
    FNX_UNROLLED
    for (int i = 0; i < Count / 2; ++i) halves[i] = chains[i] + chains[i + Count / 2];
    return folded<Count / 2>(halves);
  }
}

// For terms that lie side by side in memory. Chain i takes, in order, those whose index is i modulo
// 16.
template <class A, class B>
FNX_INLINE float interleaved_sum(Index count, const A& a, const B& b) {
  float chains[kChains] = {};
  for (Index k = 0; k < count; ++k) chains[k % kChains] = fused(a(k), b(k), chains[k % kChains]);
  return folded<kChains>(chains);
}

// For sums that lie side by side. Each `run` of terms is one chain, and the chains are added to
// `total` in order.
template <class A, class B>
FNX_INLINE float sum_in_runs(Index count, Index run, const A& a, const B& b, float total = 0) {
  for (Index first = 0; first < count; first += run) {
    float chain = 0;
    for (Index k = first; k < count && k < first + run; ++k) chain = fused(a(k), b(k), chain);
    total += chain;
  }
  return total;
}

// Reads an array as a function of the index.
struct Strided {
  const float* first;
  Index stride = 1;

  FNX_INLINE float operator()(Index k) const { return first[k * stride]; }
};

}  // namespace fnx::spec
