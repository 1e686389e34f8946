// Finding the best few of many without sorting them all.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "../spec/lanes.h"
#include "kernels.h"

namespace fnx {

// Keeps the `count` highest ranks that it is offered.
class Best {
 public:
  explicit Best(Index count) : count_(count) { ranks_.reserve(2 * count + kSlack); }

  FNX_INLINE void offer(spec::Rank rank) {
    if (rank < floor_) return;
    ranks_.push_back(rank);
    if (Index(ranks_.size()) == 2 * count_ + kSlack) trim();
  }

  // No lower rank can be among the best any more.
  spec::Rank floor() const { return floor_; }

  // The best first. Returns the end of what it wrote.
  int32_t* write_ids(int32_t* out) {
    trim();
    std::sort(ranks_.begin(), ranks_.end(), std::greater());
    for (spec::Rank rank : ranks_) *out++ = spec::id_of(rank);
    return out;
  }

 private:
  static constexpr Index kSlack = 16;

  void trim() {
    if (Index(ranks_.size()) <= count_) return;
    std::nth_element(ranks_.begin(), ranks_.begin() + count_, ranks_.end(), std::greater());
    floor_ = ranks_[count_];
    ranks_.resize(count_);
  }

  const Index count_;
  std::vector<spec::Rank> ranks_;
  spec::Rank floor_ = 0;
};

// offer(selection, token, finished, best) scores a token's finished blocks.
template <class Offer>
void select_with(const Selection& s, const Offer& offer) {
  const Index tokens = s.batch * s.tokens;
  const Index work = tokens * (s.positions[0] + s.tokens) / s.block * s.heads * s.width;
  parallel(tokens, work, [&](Index token) {
    const Index finished = std::min((Index{s.positions[token]} + 1) / s.block, s.blocks);
    int32_t* const chosen = s.out + token * s.budget;
    if (finished <= s.budget) return std::iota(chosen, chosen + s.budget, 0);
    Best best(s.budget);
    offer(s, token, finished, best);
    std::sort(chosen, best.write_ids(chosen));
  });
}

template <class V>
FNX_INLINE float largest(const float* x, Index count) {
  constexpr Index kCount = sizeof(V) / sizeof(float);
  spec::IntsOf<V> peaks = spec::IntsOf<V>{} + INT32_MIN;
  Index k = 0;
  for (; k + kCount <= count; k += kCount) {
    const spec::IntsOf<V> keys = spec::ordered(read<V>(x + k));
    peaks = keys > peaks ? keys : peaks;
  }
  int32_t lanes[kCount], peak = spec::ordered(-INFINITY);
  std::memcpy(lanes, &peaks, sizeof lanes);
  for (int32_t key : lanes) peak = std::max(peak, key);
  for (; k < count; ++k) peak = std::max(peak, spec::ordered(x[k]));
  return spec::unordered(peak);
}

}  // namespace fnx
