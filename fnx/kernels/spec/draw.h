// Drawing a token, and log-probabilities. Probabilities are summed as integers, in any order.
//
// A draw steers the logits. If it is greedy it takes the best by `rank_of`. Otherwise it turns them
// into scores, and keeps the ids that have a mass, are among the `top_k` best, have less than the
// `nucleus` mass ahead of them, and reach `min_p`. Of those it takes the best with noise added.
#pragma once

#include "elementary.h"

namespace fnx::spec {

// The order of the fields is that of `fnx.ops.sampling.Draws`.
struct Draws {
  const float* logits;                // [batch, tokens, size]
  const int32_t *positions, *forced;  // [batch, tokens]; the only id allowed, or else -1
  const int32_t* drafts;              // [batch, tokens, depth]; ids emitted after `counts`, or -1
  const int32_t* counts;              // [batch, size], as are the next two
  const bool* in_prompt;
  const float* bias;
  const float* repetitions;  // [batch, 2]; the factors for a negative and for a positive logit
  const float *frequency_penalties, *presence_penalties, *temperatures;  // [batch], as are the next
  const int32_t* top_ks;
  const float *top_ps, *min_ps;
  const uint32_t* seeds;  // [batch, 2]
  int32_t* drawn;         // [batch, tokens], as is the next
  float* confidences;
  float* probabilities;  // like the logits, or null
  Index tokens, size, depth;
};

constexpr float kLargestLogit = 3e38f;

template <class V>
FNX_INLINE V bounded(V x) {
  return x > kLargestLogit    ? all<V>(kLargestLogit)
         : x < -kLargestLogit ? all<V>(-kLargestLogit)
                              : x;
}

// Adding 0 makes -0 tie with 0.
template <class V>
FNX_INLINE V steered(const Draws& d, Index row, V logit, V bias, IntsOf<V> in_prompt,
                     IntsOf<V> count) {
  const V biased = logit + bias;
  const V factor =
      biased < 0.f ? all<V>(d.repetitions[2 * row]) : all<V>(d.repetitions[2 * row + 1]);
  const V scaled = bounded((in_prompt | count) != 0 ? biased * factor : biased);
  const V often = scaled - Lanes<V>::to_floats(count) * d.frequency_penalties[row];
  return bounded(count != 0 ? often - d.presence_penalties[row] : often) + 0.f;
}

FNX_INLINE float steered_logit(const Draws& d, Index token, int32_t id) {
  if (d.forced[token] >= 0) return id == d.forced[token] ? 0 : -kLargestLogit;
  const Index row = token / d.tokens, own = row * d.size + id;
  int32_t count = d.counts[own];
  for (Index i = 0; i < d.depth; ++i) count += d.drafts[token * d.depth + i] == id;
  return steered(d, row, d.logits[token * d.size + id], d.bias[own], d.in_prompt[own], count);
}

template <class V>
FNX_INLINE V score_at(V logit, float peak, float temperature) {
  return (logit - peak) / temperature + 0.f;
}

constexpr float kWholeMass = 0x1p40f;  // that of a score of 0

// It counts with its fraction cut off.
template <class V>
FNX_INLINE V mass_of(V score) {
  return score <= 0.f ? exponential(score) * kWholeMass : V{};
}

FNX_INLINE uint64_t whole(float mass) { return int64_t(mass); }

template <class V>
FNX_INLINE auto reaches(V mass, float min_p) {
  return mass >= 1.f && mass >= min_p * kWholeMass;
}

// Top-p of the `total` mass that top-k has left, and at least 1.
FNX_INLINE uint64_t nucleus(float top_p, uint64_t total) {
  const double share = double(top_p) * double(total);
  const uint64_t wanted = uint64_t(share) + (double(uint64_t(share)) < share);
  return wanted < 1 ? 1 : wanted < total ? wanted : total;
}

FNX_INLINE float share_of(uint64_t mass, uint64_t total) { return float(mass) / float(total); }

template <class Words>
struct Pair {
  Words first, second;
};

// Threefry-2x32 with 20 rounds (Salmon and others, 2011), of the counter (0, `number`).
template <class Words>
FNX_INLINE Pair<Words> threefry(Pair<uint32_t> key, Words number) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[] = {key.first, key.second, key.first ^ key.second ^ 0x1bd11bda};
  Words x = Words{} + keys[0], y = number + keys[1];
  FNX_UNROLLED
  for (uint32_t round = 0; round < 20; ++round) {
    x += y;
    y = (y << kRotations[round % 8] | y >> (32 - kRotations[round % 8])) ^ x;
    if (round % 4 < 3) continue;
    x += keys[(round / 4 + 1) % 3];
    y += keys[(round / 4 + 2) % 3] + round / 4 + 1;
  }
  return {x, y};
}

FNX_INLINE Pair<uint32_t> key_for(const Draws& d, Index token) {
  const uint32_t* seed = d.seeds + token / d.tokens * 2;
  return threefry({seed[0], seed[1]}, uint32_t(d.positions[token]));
}

// Gumbel's, from the random bits that `jax.random.gumbel` would take.
template <class V>
FNX_INLINE V noise(Pair<uint32_t> key, WordsOf<V> id) {
  const Pair<WordsOf<V>> bits = threefry(key, id);
  const V uniform = bits_as<V>((bits.first ^ bits.second) >> 9 | 0x3f800000) - 1.f;
  return -logarithm(-logarithm(uniform > 0.f ? uniform : all<V>(kLeastNormal)));
}

// `total` is the mass of all the logits less their peak.
FNX_INLINE float log_probability(float logit, float peak, uint64_t total) {
  return (logit - peak) - logarithm(float(total) / kWholeMass);
}

}  // namespace fnx::spec
