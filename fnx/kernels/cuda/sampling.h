// Draws a token, a block for each. The order is penalty, temperature, top-k, top-p, min-p.
#pragma once

#include "ranks.h"

namespace fnx::cuda {

// Logits, noise and `seen` are [batch, tokens, size]. The settings are [batch].
struct Draw : Kernel {
  const float *logits, *noise;
  const bool* seen;
  const float* temperatures;
  const int32_t* top_ks;
  const float *top_ps, *min_ps, *penalties;
  int32_t* drawn;
  float* confidences;
  int tokens, size;

  static constexpr int kBlockSize = 1024;
  static constexpr int kResident = 1;
  static constexpr unsigned kShortlist = 4096;
  static constexpr float kUnit = 0x1p40f;  // of probability, which is summed as integers

  struct Shared {
    Tally tally;
    Rank shortlist[kShortlist];
    unsigned listed;
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  static FNX_DEVICE uint64_t mass(float score) {
    return score <= 0 ? uint64_t(expf(score) * kUnit) : 0;
  }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    const Index first = Index(blockIdx.x) * size;
    const int row = blockIdx.x / tokens;
    const float temperature = temperatures[row], penalty = penalties[row], min_p = min_ps[row];
    // Adding zero makes -0 tie with 0.
    const auto each_logit = [&](const auto& take) {
#pragma unroll 4
      for (int id = thread(); id < size; id += kBlockSize)
        take(logits[first + id] - (seen[first + id] ? penalty : 0) + 0.f, id);
    };
    if (!(temperature > 0)) return choose(each_logit, 1, shared);

    const float peak = score_of(over_block(own_best(each_logit), Largest{}, shared.tally.each));
    const auto each_score = [&](const auto& take) {
      each_logit([&](float logit, int id) { take((logit - peak) / temperature + 0.f, id); });
    };
    const int top_k = top_ks[row] > 0 ? min(top_ks[row], size) : size;
    Rank floor = 0;
    const bool is_listed = top_k < min(size, kBlockSize) && list(each_score, top_k, shared);
    const auto each_kept = [&](const auto& take) {
      const auto if_kept = [&](Rank rank) { rank >= floor ? take(rank) : void(); };
      if (!is_listed) return each_score([&](float score, int id) { if_kept(rank_of(score, id)); });
      for (unsigned i = thread(); i < shared.listed; i += kBlockSize) if_kept(shared.shortlist[i]);
    };
    if (top_k < size) {
      floor = floor_for(top_k, shared.tally,
                        [&](const auto& take) { each_kept([&](Rank rank) { take(rank, 1); }); });
    }
    if (top_ps[row] < 1) {
      // No weight is zero, so that the floor tells every two ids apart.
      const auto each_weight = [&](const auto& take) {
        each_kept([&](Rank rank) { take(rank, mass(score_of(rank)) + 1); });
      };
      uint64_t total = 0;
      each_weight([&](Rank, uint64_t weight) { total += weight; });
      total = over_block(total, Sum{}, shared.tally.each);
      const uint64_t wanted = uint64_t(ceil(double(top_ps[row]) * total));
      const Rank found = floor_for(!wanted          ? 1
                                   : wanted < total ? wanted
                                                    : total,
                                   shared.tally, each_weight);
      floor = Largest{}(floor, found);
    }
    const auto each_noisy = [&](const auto& take) {
      each_kept([&](Rank rank) {
        const int id = id_of(rank);
        if (expf(score_of(rank)) >= min_p) take(score_of(rank) + noise[first + id], id);
      });
    };
    choose(each_noisy, temperature, shared);
  }

  template <class Each>
  static FNX_DEVICE Rank own_best(const Each& each) {
    Rank best = 0;
    each([&](float score, int id) { best = Largest{}(best, rank_of(score, id)); });
    return best;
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
  FNX_DEVICE void choose(const Each& each, float sharpness, Shared& shared) const {
    const Rank best = over_block(own_best(each), Largest{}, shared.tally.each);
    uint64_t total = 0;
    each([&](float score, int) { total += mass((score - score_of(best)) * sharpness); });
    total = over_block(total, Sum{}, shared.tally.each);
    if (thread()) return;
    drawn[blockIdx.x] = clamp(id_of(best), 0, size - 1);  // with NaN, no id may be left
    confidences[blockIdx.x] = total ? kUnit / total : NAN;
  }
};

}  // namespace fnx::cuda
