// `spec/draw.h`, with a block for each token.
#pragma once

#include "../spec/draw.h"
#include "ranks.h"

namespace fnx::cuda {

// What the kernels over a vocabulary share. each(take) calls take(value, id) for a thread's ids.
struct OverIds : Kernel {
  static constexpr int kBlockSize = 1024;
  static constexpr int kResident = 1;

  template <class Each>
  static FNX_DEVICE Rank own_best(const Each& each) {
    Rank best = 0;
    each([&](float value, int id) { best = Largest{}(best, rank_of(value, id)); });
    return best;
  }

  static FNX_DEVICE uint64_t mass(float score) { return spec::whole(spec::mass_of(score)); }

  // Of the values less their peak, each times `sharpness`.
  template <class Each>
  static FNX_DEVICE uint64_t total_mass(const Each& each, float peak, float sharpness,
                                        Tally& tally) {
    uint64_t total = 0;
    each([&](float value, int) { total += mass((value - peak) * sharpness); });
    return over_block(total, Sum{}, tally.each);
  }
};

struct Draw : OverIds {
  spec::Draws d;
  float* steered;  // scratch, like the logits
  FNX_FIELDS(d.logits, d.positions, d.forced, d.drafts, d.counts, d.in_prompt, d.bias,
             d.repetitions, d.frequency_penalties, d.presence_penalties, d.temperatures, d.top_ks,
             d.top_ps, d.min_ps, d.seeds, d.drawn, d.confidences, d.probabilities, d.tokens, d.size,
             d.depth, steered)

  static constexpr unsigned kShortlist = 4096;

  struct Shared {
    Tally tally;
    Rank shortlist[kShortlist];
    unsigned listed;
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    const int token = blockIdx.x, row = token / d.tokens, size = d.size;
    float* const logits = steered + Index(token) * size;
    float* const probabilities = d.probabilities ? d.probabilities + Index(token) * size : nullptr;
    for (int id = thread(); id < size; id += kBlockSize) {
      logits[id] = spec::steered_logit(d, token, id);
      if (probabilities) probabilities[id] = 0;
    }
    const auto each_logit = [&](const auto& take) {
#pragma unroll 4
      for (int id = thread(); id < size; id += kBlockSize) take(logits[id], id);
    };
    const float temperature = d.temperatures[row];
    if (!(temperature > 0)) {
      const int drawn = choose(each_logit, 1, shared);
      if (probabilities && !thread()) probabilities[drawn] = 1;
      return;
    }

    const float peak = score_of(over_block(own_best(each_logit), Largest{}, shared.tally.each));
    const auto each_score = [&](const auto& take) {
      each_logit([&](float logit, int id) { take(spec::score_at(logit, peak, temperature), id); });
    };
    const int top_k = d.top_ks[row] > 0 ? min(d.top_ks[row], size) : size;
    Rank floor = 0;
    const bool is_listed = top_k < min(size, kBlockSize) && list(each_score, top_k, shared);
    const auto each_above = [&](const auto& take) {
      const auto if_above = [&](Rank rank) {
        rank >= floor ? take(score_of(rank), id_of(rank)) : void();
      };
      if (!is_listed) return each_score([&](float score, int id) { if_above(rank_of(score, id)); });
      for (unsigned i = thread(); i < shared.listed; i += kBlockSize) if_above(shared.shortlist[i]);
    };
    const auto raise_floor = [&](uint64_t wanted, const auto& weight) {
      const Rank found = floor_for(wanted, shared.tally, [&](const auto& take) {
        each_above([&](float score, int id) { take(rank_of(score, id), weight(score)); });
      });
      floor = Largest{}(floor, found);
    };
    if (top_k < size) raise_floor(top_k, [](float) { return 1; });
    if (const uint64_t total = d.top_ps[row] < 1 ? total_mass(each_above, 0, 1, shared.tally) : 0)
      raise_floor(spec::nucleus(d.top_ps[row], total), [](float score) { return mass(score); });

    const auto each_kept = [&](const auto& take) {
      each_above([&](float score, int id) {
        if (spec::reaches(spec::mass_of(score), d.min_ps[row])) take(score, id);
      });
    };
    if (probabilities) {
      const uint64_t total = total_mass(each_kept, 0, 1, shared.tally);
      each_kept(
          [&](float score, int id) { probabilities[id] = spec::share_of(mass(score), total); });
    }
    const auto key = spec::key_for(d, token);
    const auto each_noisy = [&](const auto& take) {
      each_kept([&](float score, int id) { take(score + spec::noise<float>(key, id), id); });
    };
    choose(each_noisy, temperature, shared);
  }

  // The k-th of the threads' best is no better than the k-th of all, and few ids reach it.
  // Returns whether the shortlist had room for them.
  template <class Each>
  static FNX_DEVICE bool list(const Each& each, int top_k, Shared& shared) {
    if (!thread()) shared.listed = 0;
    const Rank best = own_best(each);
    const Rank floor = floor_for(top_k, shared.tally, [&](const auto& take) {
      if (best) take(best, 1);
    });
    each([&](float score, int id) {
      if (rank_of(score, id) < floor) return;
      const unsigned place = atomicAdd(&shared.listed, 1u);
      if (place < kShortlist) shared.shortlist[place] = rank_of(score, id);
    });
    __syncthreads();
    return shared.listed <= kShortlist;
  }

  template <class Each>
  FNX_DEVICE int choose(const Each& each, float sharpness, Shared& shared) const {
    const Rank best = over_block(own_best(each), Largest{}, shared.tally.each);
    const uint64_t total = total_mass(each, score_of(best), sharpness, shared.tally);
    const int drawn = total ? id_of(best) : 0;  // with NaN, no id is left
    if (thread()) return drawn;
    d.confidences[blockIdx.x] = total ? spec::share_of(spec::whole(spec::kWholeMass), total) : NAN;
    return d.drawn[blockIdx.x] = drawn;
  }
};

// The logits are [tokens, size], and the ids and their log-probabilities [tokens, count].
struct LogProbabilities : OverIds {
  const float* logits;
  const int32_t* ids;
  float* out;
  int size, count;
  FNX_FIELDS(logits, ids, out, size, count)

  size_t shared_bytes() const { return sizeof(Tally); }

  FNX_DEVICE void operator()(Block block) const {
    Tally& tally = block.as<Tally>();
    const float* own = logits + Index(blockIdx.x) * size;
    const auto each = [&](const auto& take) {
      for (int id = thread(); id < size; id += kBlockSize) take(own[id], id);
    };
    const float peak = score_of(over_block(own_best(each), Largest{}, tally.each));
    const uint64_t total = total_mass(each, peak, 1, tally);
    for (int i = thread(); i < count; i += kBlockSize) {
      const Index place = Index(blockIdx.x) * count + i;
      const bool is_known = ids[place] >= 0 && ids[place] < size;
      out[place] = is_known ? spec::log_probability(own[ids[place]], peak, total) : NAN;
    }
  }
};

}  // namespace fnx::cuda
