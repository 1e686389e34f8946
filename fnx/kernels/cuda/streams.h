// The small ops on a token's channels.
#pragma once

#include "device.h"

namespace fnx::cuda {

// x is [rows, width], a block to each row. Row i takes row i % count of the offsets.
struct RmsNorm : Kernel {
  const float* x;
  Floats offsets;
  float* out;
  int count, width;
  float epsilon;

  size_t shared_bytes() const { return kWarps * sizeof(float); }

  FNX_DEVICE void operator()(Block block) const {
    const Index first = Index(blockIdx.x) * width, first_offset = blockIdx.x % count * width;
    float squares = 0;
    for (int i = thread(); i < width; i += kThreads)
      squares = fmaf(x[first + i], x[first + i], squares);
    const float mean = over_block(squares, Sum{}, &block.as<float>()) / width;
    const float scale = 1 / sqrtf(mean + epsilon);
    for (int i = thread(); i < width; i += kThreads)
      out[first + i] = x[first + i] * scale * (1 + offsets[first_offset + i]);
  }
};

// Gates and x are [tokens, count, width]. A thread has one output.
struct GatedMean : Kernel {
  const float *gates, *x;
  float* out;
  int tokens, count, width;

  FNX_DEVICE void operator()(Block) const {
    const Index token = item() / width;
    if (token >= tokens) return;
    float sum = 0;
    for (int stream = 0; stream < count; ++stream) {
      const Index i = (token * count + stream) * width + item() % width;
      sum = fmaf(sigmoid(gates[i]), x[i], sum);
    }
    out[item()] = sum / count;
  }
};

// A thread copies one value of the trail, and computes the output that ends there.
struct CausalConv : Kernel {
  const float *x, *window;
  Floats taps;
  float *out, *trail;
  int batch, tokens, channels, tap_count, dilation;

  FNX_DEVICE void operator()(Block) const {
    const int span = (tap_count - 1) * dilation, channel = item() % channels;
    const int place = item() / channels % (span + tokens);
    const Index row = item() / channels / (span + tokens);
    if (row >= batch) return;
    const auto input = [&](int i) {
      return i < span ? window[(row * span + i) * channels + channel]
                      : x[(row * tokens + i - span) * channels + channel];
    };
    trail[item()] = input(place);
    if (place < span) return;
    float sum = 0;
    for (int i = 0; i < tap_count; ++i)
      sum = fmaf(taps[channel * tap_count + i], input(place - span + i * dilation), sum);
    out[(row * tokens + place - span) * channels + channel] = sum * sigmoid(sum);
  }
};

// Values are [batch, tokens, width], and the cache [batch, capacity, width].
struct WriteCache : Kernel {
  Floats cache;
  const int32_t* slots;
  const float* values;
  int batch, tokens, capacity, width;

  FNX_DEVICE void operator()(Block) const {
    const Index token = item() / width;
    if (token >= Index(batch) * tokens || slots[token] < 0 || slots[token] >= capacity) return;
    const Index i = (token / tokens * capacity + slots[token]) * width + item() % width;
    if (cache.type == Float::kF32) {
      at<float>(static_cast<const float*>(cache.data) + i) = values[item()];
    } else {
      at<uint16_t>(static_cast<const uint16_t*>(cache.data) + i) = to_bfloat16s(values[item()], 0);
    }
  }
};

}  // namespace fnx::cuda
