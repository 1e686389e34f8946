// Rounding the inputs of integer products, as `spec::round_inputs`.
#pragma once

#include "../spec/product.h"
#include "decoding.h"

namespace fnx::cuda {

// Of a step's two groups. `sums` are those of their bytes, times their multiples.
struct alignas(16) Multiples {
  int32_t each[2], sums[2];
};

// One step of one row.
struct Rounded {
  Quads halves[2];
  Multiples multiples;
};

// The whole block rounds one row, and gets its unit. `each` is as for `over_block`.
FNX_DEVICE float round_row(const float* x, Index row, int steps, Rounded* out, float* each) {
  const auto load_group = [&](int group, float(&values)[spec::kGroup]) {
    float peak = 0;
#pragma unroll
    for (int k = 0; k < spec::kGroup; k += 8)
      Floats{x, Float::kF32}.load_8(row, steps * kStep, group * spec::kGroup + k, values + k);
#pragma unroll
    for (float value : values) peak = larger(peak, spec::magnitude(value));
    return peak;
  };
  float values[spec::kGroup], peak = 0;
  for (int group = thread(); group < 2 * steps; group += kThreads)
    peak = larger(peak, load_group(group, values));
  const spec::Rounding rounding(over_block(peak, Largest{}, each));
  for (int group = thread(); group < 2 * steps; group += kThreads) {
    const int32_t multiple = rounding.multiple(load_group(group, values));
    Quads bytes = {};
#pragma unroll
    for (int k = 0; k < spec::kGroup; ++k)
      bytes.words[k / 4] |= uint32_t(rounding.bytes(values[k], multiple) & 255) << k % 4 * 8;
    Rounded& step = out[group / 2];
    step.halves[group % 2] = bytes;
    step.multiples.each[group % 2] = multiple;
    step.multiples.sums[group % 2] =
        bytes.dot({{0x01010101, 0x01010101, 0x01010101, 0x01010101}}) * multiple;
  }
  return rounding.unit;
}

// A block for each row.
struct RoundInputs : Kernel {
  const float* x;
  Rounded* rounded;
  float* units;
  int steps;
  FNX_FIELDS(x, rounded, units, steps)

  size_t shared_bytes() const { return kWarps * sizeof(float); }

  FNX_DEVICE void operator()(Block block) const {
    const Index row = block.number;
    const float unit = round_row(x, row, steps, rounded + row * steps, &block.as<float>());
    if (!thread()) units[row] = unit;
  }
};

}  // namespace fnx::cuda
