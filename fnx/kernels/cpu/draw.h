// Draws and log-probabilities. `V` is a vector, or one float.
#pragma once

#include <array>

#include "vocabulary_values.h"

namespace fnx {
namespace {  // each instruction set has copies of its own

template <class V>
class Drawer {
 public:
  Drawer(const spec::Draws& d, Index token, Index threads)
      : d_(d), token_(token), row_(token / d.tokens), values_(d.size, threads) {}

  void run() {
    steer();
    const float temperature = d_.temperatures[row_];
    float* const probabilities = d_.probabilities ? d_.probabilities + token_ * d_.size : nullptr;
    if (!(temperature > 0)) {
      choose(1);
      for (Index id = 0; probabilities && id < d_.size; ++id)
        probabilities[id] = id == d_.drawn[token_];
      return;
    }
    values_.replace([peak = values_.peak(), temperature](V logits, Index) {
      return spec::score_at(logits, peak, temperature);
    });
    if (d_.top_ks[row_] > 0 && d_.top_ks[row_] < d_.size) keep_best(d_.top_ks[row_]);
    if (d_.top_ps[row_] < 1) keep_nucleus();
    if (probabilities) write_probabilities(probabilities);
    add_noise();
    choose(temperature);
  }

 private:
  using Ints = spec::IntsOf<V>;
  static constexpr Index kCount = Values<V>::kCount;

  // The last id that the filters have kept so far.
  struct Floor {
    float score = Values<V>::kNoMass;
    int32_t id = INT32_MAX;

    template <class Scores, class Ids>
    FNX_INLINE auto admits(Scores scores, Ids ids) const {
      return scores > score || (scores == score && ids <= id);
    }
  };

  FNX_INLINE static Ints ids_from(int32_t first) {
    static constexpr int32_t kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(kPlaces) + first;
  }

  // Arrays that no setting needs are not read, since that would take longer than all the rest.
  void steer() {
    const Index row = row_, start = row * d_.size, whole = d_.size / kCount * kCount;
    const bool repeats = d_.repetitions[2 * row] != 1 || d_.repetitions[2 * row + 1] != 1;
    const bool counts = repeats || d_.frequency_penalties[row] || d_.presence_penalties[row];
    const float* logits = d_.logits + token_ * d_.size;
    values_.replace([=, d = d_](V padded, Index id) {
      if (id >= whole) return padded;
      int32_t in_prompt[kCount] = {};
      if (repeats) std::copy_n(d.in_prompt + start + id, kCount, in_prompt);
      return spec::steered(d, row, read<V>(logits + id), read<V>(d.bias + start + id),
                           read<Ints>(in_prompt),
                           counts ? read<Ints>(d.counts + start + id) : Ints{});
    });
    const auto mend = [&](Index id) { values_.data[id] = spec::steered_logit(d_, token_, id); };
    for (Index id = d_.forced[token_] < 0 ? whole : 0; id < d_.size; ++id) mend(id);
    for (Index i = token_ * d_.depth; i < (token_ + 1) * d_.depth; ++i) {
      if (d_.drafts[i] >= 0 && d_.drafts[i] < d_.size) mend(d_.drafts[i]);
    }
  }

  void keep_best(Index count) {
    Best best(count);
    float lowest = floor_.score;
    values_.for_each_from(lowest, 0, values_.size(), [&](int32_t id) {
      if (!(values_.data[id] >= lowest)) return;
      best.offer(spec::rank_of(values_.data[id], id));
      if (best.floor()) lowest = spec::score_of(best.floor());
    });
    std::vector<int32_t> ids(count);
    if (best.write_ids(ids.data()) == ids.data() + count)
      floor_ = {values_.data[ids.back()], ids.back()};
  }

  // A histogram of the scores finds the few ids among which top-p ends, and only those are sorted.
  void keep_nucleus() {
    const auto histograms =
        values_.of_shares([&](Index first, Index stop) { return histogram_of(first, stop); });
    std::vector<uint64_t> ahead(kBuckets + 1);
    for (int bucket = 0; bucket < kBuckets; ++bucket) {
      ahead[bucket + 1] = ahead[bucket];
      for (const auto& each : histograms) ahead[bucket + 1] += each[bucket];
    }
    if (!ahead.back()) return;
    const uint64_t wanted = spec::nucleus(d_.top_ps[row_], ahead.back());
    const int last = std::lower_bound(ahead.begin(), ahead.end(), wanted) - ahead.begin() - 1;
    uint64_t mass = ahead[last];
    for (spec::Rank rank : ranked_in(last)) {
      floor_ = {spec::score_of(rank), spec::id_of(rank)};
      if ((mass += spec::whole(spec::mass_of(floor_.score))) >= wanted) return;
    }
  }

  static constexpr int kPerNat = 64, kBuckets = -Values<V>::kNoMass * kPerNat + 1;

  FNX_INLINE static Ints buckets_of(V scores) {
    return Lanes<V>::truncated(scores > Values<V>::kNoMass ? scores * float(-kPerNat)
                                                           : spec::all<V>(kBuckets - 1));
  }

  std::vector<uint64_t> histogram_of(Index first, Index stop) const {
    std::vector<uint64_t> histogram(kBuckets);
    const Floor floor = floor_;
    for (Index at = first; at < stop; at += kCount) {
      const V scores = read<V>(values_.data + at);
      const auto counts = floor.admits(scores, ids_from(at));
      if (!Lanes<V>::any(counts)) continue;
      auto masses = bits_as<std::array<float, kCount>>(counts ? spec::mass_of(scores) : V{});
      auto buckets = bits_as<std::array<int32_t, kCount>>(buckets_of(scores));
      asm("" : "+m"(masses), "+m"(buckets));  // loading each is faster than extracting it
      for (Index i = 0; i < kCount; ++i) histogram[buckets[i]] += spec::whole(masses[i]);
    }
    return histogram;
  }

  std::vector<spec::Rank> ranked_in(int bucket) const {
    const auto shares = values_.of_shares([&](Index first, Index stop) {
      std::vector<spec::Rank> found;
      for (Index at = first; at < stop; at += kCount) {
        const auto buckets = buckets_of(read<V>(values_.data + at));
        if (!Lanes<V>::any(buckets == bucket)) continue;
        for (int32_t id = at; id < at + kCount; ++id) {
          if (bits_as<std::array<int32_t, kCount>>(buckets)[id - at] == bucket)
            found.push_back(spec::rank_of(values_.data[id], id));
        }
      }
      return found;
    });
    std::vector<spec::Rank> ranks;
    for (const auto& each : shares) ranks.insert(ranks.end(), each.begin(), each.end());
    std::sort(ranks.begin(), ranks.end(), std::greater());
    return ranks;
  }

  void write_probabilities(float* out) const {
    uint64_t total = 0;
    for (int32_t id = 0; id < d_.size; ++id) {
      const float score = values_.data[id], mass = spec::mass_of(score);
      out[id] = floor_.admits(score, id) && spec::reaches(mass, d_.min_ps[row_]) ? mass : 0;
      total += spec::whole(out[id]);
    }
    for (Index id = 0; total && id < d_.size; ++id)
      out[id] = spec::share_of(spec::whole(out[id]), total);
  }

  // The ids that are not kept get -infinity.
  void add_noise() {
    values_.replace([floor = floor_, min_p = d_.min_ps[row_], key = spec::key_for(d_, token_)](
                        V scores, Index first) {
      const V dropped = spec::all<V>(-INFINITY);
      const auto is_admitted = floor.admits(scores, ids_from(first));
      if (!Lanes<V>::any(is_admitted)) return dropped;
      const auto is_kept = is_admitted && spec::reaches(spec::mass_of(scores), min_p);
      if (!Lanes<V>::any(is_kept)) return dropped;
      const V noise = spec::noise<V>(key, bits_as<spec::WordsOf<V>>(ids_from(first)));
      return is_kept ? scores + noise : dropped;
    });
  }

  void choose(float sharpness) const {
    const float peak = values_.peak();
    const uint64_t total = values_.total_mass(peak, sharpness);
    d_.confidences[token_] = total ? spec::share_of(spec::whole(spec::kWholeMass), total) : NAN;
    d_.drawn[token_] = values_.find(peak);
  }

  const spec::Draws& d_;
  const Index token_, row_;
  const Values<V> values_;  // the steered logits, then the scores, and then those with their noise
  Floor floor_;
};

template <class V>
void draw(const spec::Draws& d, Index batch) {
  for_each_token(batch * d.tokens, d.size,
                 [&](Index token, Index threads) { Drawer<V>(d, token, threads).run(); });
}

template <class V>
void log_probabilities(const Scoring& s) {
  for_each_token(s.tokens, s.size, [&](Index token, Index threads) {
    const Values<V> logits(s.size, threads);
    std::copy_n(s.logits + token * s.size, s.size, logits.data);
    const float peak = logits.peak();
    const uint64_t total = logits.total_mass(peak, 1);
    for (Index i = token * s.count; i < (token + 1) * s.count; ++i) {
      const bool is_known = s.ids[i] >= 0 && s.ids[i] < s.size;
      s.out[i] = is_known ? spec::log_probability(logits.data[s.ids[i]], peak, total) : NAN;
    }
  });
}

}  // namespace
}  // namespace fnx
