// A matrix's row times a token. With floats, that is the `interleaved_sum` of the values and the
// inputs. This file has the integer product, and the vision tower's.
#pragma once

#include "elementary.h"
#include "sums.h"

namespace fnx::spec {

constexpr int kGroup = 16;           // columns whose inputs share a multiple
constexpr int kProductRun = 512;     // columns, after which a chain starts again
constexpr int kMostMultiple = 2048;  // with which 32 columns' sum fits 32 bits, in any format

template <class V>
FNX_INLINE V dequantised(V level, V scale, V row_scale, V bias) {
  return level * scale * row_scale + bias;
}

// An input becomes a signed byte, times its group's multiple, times its token's unit.
struct Rounding {
  float unit;  // not finite if an input is not
  float per_peak;

  // `peak` is the token's largest magnitude.
  FNX_INLINE explicit Rounding(float peak)
      : unit(peak / (127.f * kMostMultiple)), per_peak(peak > 1e-30f ? kMostMultiple / peak : 0) {}

  FNX_INLINE int32_t multiple(float peak_of_group) const {
    const float ratio = peak_of_group * per_peak;
    return ratio < kMostMultiple - 1 ? int32_t(ratio) + 1 : kMostMultiple;
  }

  // In each lane's lowest 8 bits.
  template <class V>
  FNX_INLINE IntsOf<V> bytes(V x, int32_t multiple) const {
    return ints(x * (127 * per_peak / multiple) + kRounder);
  }
};

struct RoundedGroup {
  int16_t bytes[kGroup];
  int32_t multiple;
};

// Returns the unit. `count` is a multiple of the group.
FNX_INLINE float round_inputs(const float* x, Index count, RoundedGroup* out) {
  const auto peak_of = [](const float* values, Index some) {
    float peak = 0;
    for (Index k = 0; k < some; ++k) peak = larger(peak, magnitude(values[k]));
    return peak;
  };
  const Rounding rounding(peak_of(x, count));
  for (const float* own = x; own < x + count; own += kGroup, ++out) {
    out->multiple = rounding.multiple(peak_of(own, kGroup));
    for (int k = 0; k < kGroup; ++k) out->bytes[k] = int8_t(rounding.bytes(own[k], out->multiple));
  }
  return rounding.unit;
}

// 16 or 32 columns that share a scale and a bias join a chain. `dot` is the sum of their levels
// times their rounded inputs, and `inputs` that of those alone. Both are exact, and then rounded.
template <class V>
FNX_INLINE V with_bias(V chain, V bias, V inputs) {
  return fused(bias, inputs, chain);
}

template <class V>
FNX_INLINE V with_levels(V chain, V scale, IntsOf<V> dot) {
  return fused(Lanes<V>::to_floats(dot), scale, chain);
}

// 16 weights of a row. Its scale includes any row scale.
struct WeightGroup {
  int16_t levels[kGroup];
  float scale, bias;
};

// `together` is 1 if the format has a scale for every 16 columns, and otherwise 2.
FNX_INLINE float integer_product(const WeightGroup* weights, const RoundedGroup* x, Index groups,
                                 int together, float unit) {
  float total = 0;
  for (Index first = 0; first < groups; first += kProductRun / kGroup) {
    float chain = 0;
    for (Index g = first; g < groups && g < first + kProductRun / kGroup; g += together) {
      int32_t dot = 0, inputs = 0;
      for (Index i = g; i < g + together; ++i) {
        int32_t own_dot = 0, own_inputs = 0;
        for (int k = 0; k < kGroup; ++k) own_dot += weights[i].levels[k] * x[i].bytes[k];
        for (int k = 0; k < kGroup; ++k) own_inputs += x[i].bytes[k];
        dot += own_dot * x[i].multiple;
        inputs += own_inputs * x[i].multiple;
      }
      chain = with_levels(with_bias(chain, weights[g].bias, float(inputs)), weights[g].scale, dot);
    }
    total += chain;
  }
  return total * unit;
}

FNX_INLINE float biased_product(const float* weights, const float* x, Index count, float bias) {
  return sum_in_runs(count, kProductRun, Strided{weights}, Strided{x}, bias);
}

}  // namespace fnx::spec
