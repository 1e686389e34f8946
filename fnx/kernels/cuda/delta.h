// The gated delta rule, token by token, for prefill and decoding alike.
// Arrays are [batch, tokens, heads, ...], and memories [batch, heads, key_width, value_width].
#pragma once

#include "../spec/delta.h"
#include "device.h"

namespace fnx::cuda {

// A block has 32 columns of one head's memory. A lane has a column, and a warp one run of its rows,
// which it keeps in registers.
struct DeltaRule : Kernel {
  const float *memory, *queries, *keys, *values, *log_decays, *betas;
  float *outputs, *deltas;
  int tokens, heads, key_width, value_width;
  FNX_FIELDS(memory, queries, keys, values, log_decays, betas, outputs, deltas, tokens, heads,
             key_width, value_width)

  static constexpr int kRun = spec::kShortRun;

  struct alignas(16) Token {
    float key[kWarps * kRun], query[kWarps * kRun], values[kLanes], decay, beta;
  };
  struct Shared {
    Token staged[kWarps];  // which are read from device memory together
    float by_key[kWarps][kLanes], by_query[kWarps][kLanes];
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    const int slices = pieces(value_width, kLanes),
              column = block.number % slices * kLanes + lane();
    const Index head = block.number / slices;  // counted through the batch
    const int first_row = warp() * kRun, count = column < value_width ? key_width - first_row : 0;
    const auto place = [&](int token) {
      return (head / heads * tokens + token) * heads + head % heads;
    };
    float own[kRun];
#pragma unroll
    for (int k = 0; k < kRun; ++k)
      own[k] = k < count ? memory[(head * key_width + first_row + k) * value_width + column] : 0;

    // As `spec::recall`. Keys and queries have their own `chains`, so one barrier serves each.
    const auto recall = [&](const float* probe, float(&chains)[kWarps][kLanes]) {
      float chain = 0, total = 0;
#pragma unroll
      for (int k = 0; k < kRun; ++k)
        if (k < count) chain = spec::fused(probe[first_row + k], own[k], chain);
      chains[warp()][lane()] = chain;
      __syncthreads();
      for (int run = 0; run < pieces(key_width, kRun); ++run) total += chains[run][lane()];
      return total;
    };
    for (int first = 0; first < tokens; first += kWarps) {
      if (first + warp() < tokens) stage(place(first + warp()), column, shared.staged[warp()]);
      __syncthreads();
      for (int t = 0; t < min(kWarps, tokens - first); ++t) {
        const Token& token = shared.staged[t];
        const float recalled = recall(token.key, shared.by_key);
        const float delta = spec::delta_of(token.values[lane()], recalled, token.decay, token.beta);
#pragma unroll
        for (int k = 0; k < kRun; ++k)
          if (k < count)
            own[k] = spec::remember(own[k], token.decay, token.key[first_row + k], delta);
        const float output = recall(token.query, shared.by_query);
        if (warp() || column >= value_width) continue;
        deltas[place(first + t) * value_width + column] = delta;
        outputs[place(first + t) * value_width + column] = output;
      }
    }
  }

  // Each warp reads one token.
  FNX_DEVICE void stage(Index place, int column, Token& token) const {
    for (int k = lane(); k < key_width; k += kLanes) {
      token.key[k] = keys[place * key_width + k];
      token.query[k] = queries[place * key_width + k];
    }
    token.values[lane()] = column < value_width ? values[place * value_width + column] : 0;
    if (lane()) return;
    token.decay = spec::fading(log_decays[place]);
    token.beta = betas[place];
  }
};

// In place. A thread has 8 rows of one column.
struct AdvanceMemory : Kernel {
  float* memory;
  const float *keys, *deltas, *log_decays;
  const int32_t *starts, *stops;
  int batch, tokens, heads, key_width, value_width;
  FNX_FIELDS(memory, keys, deltas, log_decays, starts, stops, batch, tokens, heads, key_width,
             value_width)

  static constexpr int kRows = 8;

  FNX_DEVICE void operator()(Block block) const {
    const int groups = pieces(key_width, kRows), column = block.item() % value_width;
    const int first = block.item() / value_width % groups * kRows,
              count = min(kRows, key_width - first);
    const Index head = block.item() / value_width / groups, row = head / heads;
    if (row >= batch) return;
    float* cells = memory + (head * key_width + first) * value_width + column;
    float own[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) own[k] = k < count ? cells[k * value_width] : 0;
    for (int t = max(starts[row], 0); t < min(stops[row], tokens); ++t) {
      const Index place = (row * tokens + t) * heads + head % heads;
      const float decay = spec::fading(log_decays[place]);
      const float delta = deltas[place * value_width + column];
      float key[kRows];
      Floats{keys, Float::kF32}.load_8(place, key_width, first, key);
#pragma unroll
      for (int k = 0; k < kRows; ++k) own[k] = spec::remember(own[k], decay, key[k], delta);
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k)
      if (k < count) cells[k * value_width] = own[k];
  }
};

}  // namespace fnx::cuda
