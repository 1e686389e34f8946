// Products with the types of the fewest bits, for which making floats would take longer than
// reading the codes. Inputs are rounded to 8 bits, with a scale for every 16, and meet the codes in
// `dp4a`.
#pragma once

#include "products.h"

namespace fnx::cuda {

// 32 inputs of one row.
struct Rounded {
  uint4 halves[2];
  float2 scales;
  int32_t sums[2];
};

// A thread for each step of each row.
struct RoundInputs : Kernel {
  const float* x;
  Rounded* out;
  int steps;

  FNX_DEVICE void operator()(Block) const {
    if (item() >= steps) return;
    Rounded rounded;
    rounded.scales = {round_half(0, rounded), round_half(1, rounded)};
    out[item()] = rounded;
  }

 private:
  // Returns the scale, which is not finite if an input is not.
  FNX_DEVICE float round_half(int half, Rounded& rounded) const {
    constexpr float kRounder =
        0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    float values[16], peak = 0;
    for (int i = 0; i < 16; i += 8)
      Floats{x, Float::kF32}.load_8(item(), kStep, 16 * half + i, values + i);
#pragma unroll
    for (float value : values) peak = larger(peak, fabsf(value));
    const float factor = peak > 1e-30f ? 127 / peak : 0;
    uint32_t quads[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i)
      quads[i / 4] |= (__float_as_uint(values[i] * factor + kRounder) & 255) << i % 4 * 8;
    rounded.halves[half] = {quads[0], quads[1], quads[2], quads[3]};
    rounded.sums[half] = 0;
#pragma unroll
    for (uint32_t quad : quads)
      rounded.sums[half] = __dp4a(int(quad), 0x01010101, rounded.sums[half]);
    return peak / 127;
  }
};

// A warp has one output, and a lane every 32nd step. Here `x` points to `Rounded` steps.
struct IntegerProducts : Products {
  static constexpr int kRows = 8;  // that meet a step while it is unpacked

  FNX_DEVICE void operator()(Block) const {
    const Work own = work(WideProducts::kTiles * kSide, kWarps);
    if (own.first_output + warp() >= own.outputs) return;
    const int steps = own.target.matrix.form.inputs / kStep;
    for (int first = 0; first < own.tile.count; first += kRows) {
      float sums[kRows] = {};
      for (int step = lane(); step < steps; step += kLanes) {
        Unpacked codes = {};
        unpack(own.target.matrix, own.weight_row(warp()), step, codes);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (first + i >= own.tile.count) continue;
          const Index row = int(output_row(own, first + i)) / uses;
          add_step(codes, reinterpret_cast<const Rounded*>(x)[row * steps + step], sums[i]);
        }
      }
      put_sums(own, first, sums);
    }
  }

 private:
  static FNX_DEVICE void add_step(const Unpacked& codes, const Rounded& inputs, float& sum) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 four = inputs.halves[half];
      const uint32_t quads[] = {four.x, four.y, four.z, four.w};
      int dot = (128 - int(codes.centre)) * inputs.sums[half];  // since the codes go in signed
#pragma unroll
      for (int i = 0; i < 4; ++i)
        dot = __dp4a(int(codes.quads[4 * half + i] ^ 0x80808080), int(quads[i]), dot);
      const float in_units = fmaf(codes.scales[half], dot, codes.biases[half] * inputs.sums[half]);
      sum = fmaf(in_units, half ? inputs.scales.y : inputs.scales.x, sum);
    }
  }
};

}  // namespace fnx::cuda
