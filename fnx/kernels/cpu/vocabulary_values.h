// Passes over a value for each token id. `V` is a vector, or one float.
#pragma once

#include "../spec/draw.h"
#include "ranking.h"
#include "scratch.h"

namespace fnx {
namespace {  // each instruction set has copies of its own

constexpr Index kWorkPerId = 16;

// Calls run(token, threads) for each. The threads take a token each, or if those are few, share it.
template <class Run>
void for_each_token(Index tokens, Index size, const Run& run) {
  const bool shares = tokens < thread_count();
  parallel(tokens, shares ? 0 : kWorkPerId * tokens * size,
           [&](Index token) { run(token, shares ? thread_count() : 1); });
}

// A value for each id, and then -infinity up to a whole vector.
template <class V>
class Values {
 public:
  static constexpr Index kCount = sizeof(V) / sizeof(float);
  float* const data;

  Values(Index size, Index threads)
      : data(scratch().template of<float>(round_up(size, kCount))),
        size_(round_up(size, kCount)),
        threads_(threads) {
    std::fill(data + size, data + size_, -INFINITY);
  }

  // Calls run(share, first, stop) for each thread's share of the ids.
  template <class Run>
  void in_shares(const Run& run) const {
    const Index each = round_up((size_ + threads_ - 1) / threads_, kCount);
    parallel(threads_, kWorkPerId * size_, [&](Index share) {
      run(share, std::min(share * each, size_), std::min((share + 1) * each, size_));
    });
  }

  // The results of run(first, stop).
  template <class Run>
  auto of_shares(const Run& run) const {
    std::vector<decltype(run(0, 0))> results(threads_);
    in_shares([&](Index share, Index first, Index stop) { results[share] = run(first, stop); });
    return results;
  }

  // Each vector becomes change(vector, its first id).
  template <class Change>
  void replace(const Change& change) const {
    in_shares([&](Index, Index first, Index stop) {
      const Change own = change;  // so that what it holds stays in registers
      for (float *const start = data, *at = start + first; at < start + stop; at += kCount) {
        const V changed = own(read<V>(at), at - start);
        std::memcpy(at, &changed, sizeof changed);
      }
    });
  }

  // Calls take(id) for at least those that are no lower than `lowest`, which it may raise.
  template <class Take>
  FNX_INLINE void for_each_from(const float& lowest, Index first, Index stop,
                                const Take& take) const {
    for (Index at = first; at < stop; at += kCount) {
      if (!Lanes<V>::any(read<V>(data + at) >= lowest)) continue;
      for (int32_t id = at; id < at + kCount; ++id) take(id);
    }
  }

  float peak() const {
    const auto peaks =
        of_shares([&](Index first, Index stop) { return largest<V>(data + first, stop - first); });
    return largest<float>(peaks.data(), peaks.size());
  }

  // The first id with that value, or else 0.
  int32_t find(float value) const {
    Index at = 0;
    while (at < size_ && !Lanes<V>::any(read<V>(data + at) == value)) at += kCount;
    return at < size_ ? std::find(data + at, data + size_, value) - data : 0;
  }

  // The mass of the values less their peak, each times `sharpness`. The lanes sum its halves.
  uint64_t total_mass(float peak, float sharpness) const {
    constexpr Index kMostAdded = 1024 * kCount;
    const auto totals = of_shares([&](Index first, Index stop) {
      uint64_t total = 0;
      for (; first < stop; first += kMostAdded) {
        spec::IntsOf<V> halves[2] = {};
        for (Index at = first; at < std::min(first + kMostAdded, stop); at += kCount) {
          const V score = (read<V>(data + at) - peak) * sharpness;
          if (!Lanes<V>::any(score > kNoMass)) continue;
          const V mass = spec::mass_of(score);
          const spec::IntsOf<V> high = Lanes<V>::truncated(mass * 0x1p-20f);
          halves[0] += Lanes<V>::truncated(mass - Lanes<V>::to_floats(high) * 0x1p20f);
          halves[1] += high;
        }
        int32_t sums[2 * kCount];
        std::memcpy(sums, halves, sizeof sums);
        for (Index i = 0; i < 2 * kCount; ++i) total += uint64_t(sums[i]) << i / kCount * 20;
      }
      return total;
    });
    return std::accumulate(totals.begin(), totals.end(), uint64_t{});
  }

  Index size() const { return size_; }

  static constexpr float kNoMass = -28;  // no lower score has one

 private:
  static Scratch& scratch() {
    static thread_local Scratch own;
    return own;
  }

  const Index size_, threads_;
};

}  // namespace
}  // namespace fnx
