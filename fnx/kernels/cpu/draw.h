// Draws and log-probabilities, a token for each thread. `V` is a vector, or one float.
#pragma once

#include "../spec/draw.h"
#include "kernels.h"
#include "ranking.h"
#include "scratch.h"

namespace fnx {
namespace {  // each instruction set has copies of its own

// Sets out[k] to formula(k, lanes), whose second argument has the type to compute in.
template <class V, class Formula>
FNX_INLINE void fill_with(float* out, Index count, const Formula& formula) {
  constexpr Index kCount = sizeof(V) / sizeof(float);
  Index k = 0;
  for (; k + kCount <= count; k += kCount) {
    const V values = formula(k, V{});
    std::memcpy(out + k, &values, sizeof values);
  }
  for (; k < count; ++k) out[k] = formula(k, 0.f);
}

// The mass of the values less their peak, each times `sharpness`.
template <class V>
uint64_t total_mass(const float* values, Index count, float peak, float sharpness) {
  constexpr Index kPiece = 256;
  uint64_t total = 0;
  for (Index first = 0; first < count; first += kPiece) {
    float masses[kPiece];
    const Index some = std::min(kPiece, count - first);
    fill_with<V>(masses, some, [&](Index k, auto lanes) {
      return spec::mass_of((read<decltype(lanes)>(values + first + k) - peak) * sharpness);
    });
    for (Index k = 0; k < some; ++k) total += spec::whole(masses[k]);
  }
  return total;
}

template <class V>
class Drawer {
 public:
  Drawer(const spec::Draws& d, Index token) : d_(d), token_(token), row_(token / d.tokens) {
    static thread_local Scratch scratch;
    const Index room = round_up(d.size, 16);
    scores_ = scratch.of<float>(4 * room);
    masses_ = scores_ + room;
    ids_ = reinterpret_cast<int32_t*>(masses_ + room);
    spare_ = ids_ + room;
  }

  void run() {
    steer();
    const float temperature = d_.temperatures[row_];
    float* const probabilities = d_.probabilities ? d_.probabilities + token_ * d_.size : nullptr;
    if (probabilities) std::fill_n(probabilities, d_.size, 0.f);
    if (!(temperature > 0)) {
      d_.drawn[token_] = choose(scores_, d_.size, 1);
      if (probabilities) probabilities[d_.drawn[token_]] = 1;
      return;
    }
    const float peak = largest<V>(scores_, d_.size);
    fill_with<V>(scores_, d_.size, [scores = scores_, peak, temperature](Index k, auto lanes) {
      return spec::score_at(read<decltype(lanes)>(scores + k), peak, temperature);
    });
    const Index count = filter();
    if (probabilities) write_probabilities(count, probabilities);
    const Index place = choose(with_noise(count), count, temperature);
    d_.drawn[token_] = count ? ids_[place] : 0;  // with NaN, no id is left
  }

 private:
  // Arrays that no setting needs are not read, since that would take longer than all the rest.
  void steer() {
    const spec::Draws d = d_;
    const Index row = row_, first = row * d.size;
    const float* logits = d.logits + token_ * d.size;
    const bool repeats = d.repetitions[2 * row] != 1 || d.repetitions[2 * row + 1] != 1;
    const bool counts = repeats || d.frequency_penalties[row] || d.presence_penalties[row];
    fill_with<V>(scores_, d.size, [&](Index id, auto lanes) {
      using Floats = decltype(lanes);
      using Integers = spec::IntsOf<Floats>;
      int32_t in_prompt[sizeof lanes / 4] = {};
      if (repeats) std::copy_n(d.in_prompt + first + id, sizeof lanes / 4, in_prompt);
      return spec::steered(d, row, read<Floats>(logits + id), read<Floats>(d.bias + first + id),
                           read<Integers>(in_prompt),
                           counts ? read<Integers>(d.counts + first + id) : Integers{});
    });
    for (Index i = 0; i < d.depth; ++i) {
      const int32_t id = d.drafts[token_ * d.depth + i];
      if (id >= 0 && id < d.size) scores_[id] = spec::steered_logit(d, token_, id);
    }
    for (int32_t id = 0; d.forced[token_] >= 0 && id < d.size; ++id)
      scores_[id] = spec::steered_logit(d, token_, id);
  }

  // Lists the ids that pass the filters, in order, and returns their number. Theirs are the only
  // masses that are sure to be set.
  Index filter() {
    const Index top_k = d_.top_ks[row_];
    Index count = d_.size;
    if (top_k > 0 && top_k < d_.size) {
      count = list_best(top_k);
    } else {
      std::iota(ids_, ids_ + count, 0);
      fill_with<V>(masses_, count, [scores = scores_](Index k, auto lanes) {
        return spec::mass_of(read<decltype(lanes)>(scores + k));
      });
    }
    const spec::Rank floor = d_.top_ps[row_] < 1 ? floor_of_nucleus(count) : 0;
    const float lowest = floor ? spec::score_of(floor) : -INFINITY, min_p = d_.min_ps[row_];
    return keep(ids_, count, ids_, [&](int32_t id) {
      const bool is_inside = scores_[id] == lowest ? rank(id) >= floor : scores_[id] > lowest;
      return is_inside & spec::reaches(masses_[id], min_p);
    });
  }

  Index list_best(Index top_k) {
    Best best(top_k);
    float lowest = -INFINITY;
    for (int32_t id = 0; id < d_.size; ++id) {
      if (!(scores_[id] >= lowest)) continue;
      best.offer(rank(id));
      if (best.floor()) lowest = spec::score_of(best.floor());
    }
    const Index count = best.write_ids(ids_) - ids_;
    std::sort(ids_, ids_ + count);
    for (Index i = 0; i < count; ++i) masses_[ids_[i]] = spec::mass_of(scores_[ids_[i]]);
    return count;
  }

  // The rank of the last id that top-p keeps. A histogram of the scores finds the few ids among
  // which it lies, and only those are sorted.
  spec::Rank floor_of_nucleus(Index count) {
    constexpr int kPerNat = 64, kBuckets = 28 * kPerNat;  // no lower score has a mass
    const auto bucket = [&](int32_t id) {
      const float place = scores_[id] * -kPerNat;
      return int(place < kBuckets - 1 ? place : kBuckets - 1);
    };
    uint64_t histogram[kBuckets] = {}, ahead = 0;
    for (Index i = 0; i < count; ++i) histogram[bucket(ids_[i])] += spec::whole(masses_[ids_[i]]);
    const uint64_t total = std::accumulate(histogram, histogram + kBuckets, uint64_t{});
    if (!total) return 0;
    const uint64_t wanted = spec::nucleus(d_.top_ps[row_], total);
    int found = 0;
    while (ahead + histogram[found] < wanted) ahead += histogram[found++];
    const Index near = keep(ids_, count, spare_, [&](int32_t id) { return bucket(id) == found; });
    const auto is_better = [&](int32_t a, int32_t b) { return rank(a) > rank(b); };
    if (!std::is_sorted(spare_, spare_ + near, is_better))
      std::sort(spare_, spare_ + near, is_better);
    for (const int32_t* id = spare_;; ++id) {
      if ((ahead += spec::whole(masses_[*id])) >= wanted) return rank(*id);
    }
  }

  void write_probabilities(Index count, float* out) const {
    uint64_t total = 0;
    for (Index i = 0; i < count; ++i) total += spec::whole(masses_[ids_[i]]);
    for (Index i = 0; i < count; ++i)
      out[ids_[i]] = spec::share_of(spec::whole(masses_[ids_[i]]), total);
  }

  // Those of the listed ids. They take the masses' place.
  const float* with_noise(Index count) {
    for (Index i = 0; i < count; ++i) masses_[i] = scores_[ids_[i]];
    const auto key = spec::key_for(d_, token_);
    fill_with<V>(masses_, count, [key, scores = masses_, ids = ids_](Index i, auto lanes) {
      using Floats = decltype(lanes);
      return read<Floats>(scores + i) +
             spec::noise<Floats>(key, read<spec::WordsOf<Floats>>(ids + i));
    });
    return masses_;
  }

  // Returns the place of the first of the best, and notes how clearly it won.
  Index choose(const float* values, Index count, float sharpness) const {
    const float peak = largest<V>(values, count);
    const uint64_t total = total_mass<V>(values, count, peak, sharpness);
    d_.confidences[token_] = total ? spec::share_of(spec::whole(spec::kWholeMass), total) : NAN;
    return peak == peak ? std::find(values, values + count, peak) - values : 0;
  }

  spec::Rank rank(int32_t id) const { return spec::rank_of(scores_[id], id); }

  template <class Test>
  FNX_INLINE static Index keep(const int32_t* ids, Index count, int32_t* out, const Test& test) {
    Index kept = 0;
    for (Index i = 0; i < count; ++i) {
      const int32_t id = ids[i];
      const bool is_kept = test(id);
      out[kept] = id;
      kept += is_kept;
    }
    return kept;
  }

  const spec::Draws& d_;
  const Index token_, row_;
  float *scores_, *masses_;  // by id
  int32_t *ids_, *spare_;
};

template <class V>
void draw(const spec::Draws& d, Index batch) {
  parallel(batch * d.tokens, 32 * batch * d.tokens * d.size,
           [&](Index token) { Drawer<V>(d, token).run(); });
}

template <class V>
void log_probabilities(const Scoring& s) {
  parallel(s.tokens, 16 * s.tokens * s.size, [&](Index token) {
    const float* logits = s.logits + token * s.size;
    const float peak = largest<V>(logits, s.size);
    const uint64_t total = total_mass<V>(logits, s.size, peak, 1);
    for (Index i = token * s.count; i < (token + 1) * s.count; ++i) {
      const bool is_known = s.ids[i] >= 0 && s.ids[i] < s.size;
      s.out[i] = is_known ? spec::log_probability(logits[s.ids[i]], peak, total) : NAN;
    }
  });
}

}  // namespace
}  // namespace fnx
