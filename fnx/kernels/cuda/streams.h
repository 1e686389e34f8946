// The small ops on a token's channels.
#pragma once

#include "../spec/streams.h"
#include "../spec/sums.h"
#include "device.h"

namespace fnx::cuda {

// x is [rows, width], a block to each row. Row i takes row i % count of the offsets.
struct RmsNorm : Kernel {
  const float* x;
  Floats offsets;
  float* out;
  int count, width;
  float epsilon;
  FNX_FIELDS(x, offsets, out, count, width, epsilon)

  static constexpr int kStaged = 4096;  // values that the block reads ahead of the chains

  struct Shared {
    float values[kStaged], squares;
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    const Index first = Index(block.number) * width, first_offset = block.number % count * width;
    float chain = 0;
    for (int start = 0; start < width; start += kStaged) {
      const int size = min(kStaged, width - start);
      if (start) __syncthreads();
      for (int i = thread(); i < size; i += kThreads) shared.values[i] = x[first + start + i];
      __syncthreads();
      for (int i = thread(); i < size && thread() < spec::kChains; i += spec::kChains)
        chain = spec::fused(shared.values[i], shared.values[i], chain);
    }
    if (!warp()) chain = over_lanes<spec::kChains>(chain, Sum{});
    if (!thread()) shared.squares = chain;
    __syncthreads();
    const float scale = spec::inverse_rms(shared.squares, width, epsilon);
    for (int i = thread(); i < width; i += kThreads)
      out[first + i] = spec::normed(x[first + i], scale, offsets[first_offset + i]);
  }
};

// Gates and x are [tokens, count, width]. A thread has one output.
struct GatedMean : Kernel {
  const float *gates, *x;
  float* out;
  int tokens, count, width;
  FNX_FIELDS(gates, x, out, tokens, count, width)

  FNX_DEVICE void operator()(Block block) const {
    const Index token = block.item() / width;
    if (token >= tokens) return;
    const Index first = token * count * width + block.item() % width;
    const spec::Strided gate = {gates + first, width}, stream = {x + first, width};
    out[block.item()] = spec::gated_mean<float>(count, gate, stream);
  }
};

// A thread copies one value of the trail, and computes the output that ends there.
struct CausalConv : Kernel {
  const float *x, *window;
  Floats taps;
  float *out, *trail;
  int batch, tokens, channels, tap_count, dilation;
  FNX_FIELDS(x, window, taps, out, trail, batch, tokens, channels, tap_count, dilation)

  FNX_DEVICE void operator()(Block block) const {
    const int span = (tap_count - 1) * dilation, channel = block.item() % channels;
    const int place = block.item() / channels % (span + tokens);
    const Index row = block.item() / channels / (span + tokens);
    if (row >= batch) return;
    const auto input = [&](int i) {
      return i < span ? window[(row * span + i) * channels + channel]
                      : x[(row * tokens + i - span) * channels + channel];
    };
    trail[block.item()] = input(place);
    if (place < span) return;
    out[(row * tokens + place - span) * channels + channel] = spec::convolved<float>(
        tap_count, [&](int i) { return taps[channel * tap_count + i]; },
        [&](int i) { return input(place - span + i * dilation); });
  }
};

// Values are [batch, tokens, width], and the cache [batch, capacity, width].
struct WriteCache : Kernel {
  Floats cache;
  const int32_t* slots;
  const float* values;
  int batch, tokens, capacity, width;
  FNX_FIELDS(cache, slots, values, batch, tokens, capacity, width)

  FNX_DEVICE void operator()(Block block) const {
    const Index token = block.item() / width;
    if (token >= Index(batch) * tokens || slots[token] < 0 || slots[token] >= capacity) return;
    const Index i = (token / tokens * capacity + slots[token]) * width + block.item() % width;
    if (cache.type == Float::kF32) {
      at<float>(static_cast<const float*>(cache.data) + i) = values[block.item()];
    } else {
      at<uint16_t>(static_cast<const uint16_t*>(cache.data) + i) =
          to_bfloat16s(values[block.item()], 0);
    }
  }
};

}  // namespace fnx::cuda
