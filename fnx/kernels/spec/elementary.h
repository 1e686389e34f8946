// The elementary functions. Each library's differ in their last bits, so fnx has its own.
#pragma once

#include "lanes.h"

namespace fnx::spec {

// Horner's rule, for coefficients from the constant up.
template <class V, class... Higher>
FNX_INLINE V polynomial([[maybe_unused]] V x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher)) return fused(polynomial(x, higher...), x, all<V>(lowest));
  return all<V>(lowest);
}

constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;  // they add up to log(2)

// exp(x) is 2^n exp(r), with |r| <= log(2) / 2. What would be subnormal is 0.
template <class V>
FNX_INLINE V exponential(V x) {
  const V raised = fused(x, all<V>(1.44269504f), all<V>(kRounder)), n = raised - kRounder;
  const V r = fused(n, all<V>(-kLog2Low), fused(n, all<V>(-kLog2High), x));
  const V series = polynomial(r, 1, 1.f, 0.5f, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  const V scaled = bits_as<V>(words(series) + (words(raised) << 23));
  return x < -87.3f ? V{} : x <= 88.72283f ? scaled : x + INFINITY;
}

// The weight of a key, or the decay of a memory. A smaller one could not matter, and its products
// would be subnormal, which slows some processors a hundredfold.
template <class V>
FNX_INLINE V fading(V x) {
  return x < -64.f ? V{} : exponential(x);
}

template <class V>
FNX_INLINE V sigmoid(V x) {
  return 1.f / (1.f + exponential(-x));
}

// x is 2^n (1 + f), with 1 + f between the roots of 1/2 and 2. The series is that of 2 atanh(s).
template <class V>
FNX_INLINE V logarithm(V x) {
  const auto is_subnormal = x < kLeastNormal;
  const WordsOf<V> bits = words(is_subnormal ? x * 0x1p24f : x);
  const IntsOf<V> exponent = bits_as<IntsOf<V>>(bits - 0x3f3504f3) >> 23;
  const V f = bits_as<V>(bits - (bits_as<WordsOf<V>>(exponent) << 23)) - 1.f;
  const V n = Lanes<V>::to_floats(is_subnormal ? exponent - 24 : exponent);
  const V s = f / (2.f + f), z = s * s;
  const V rest = z * polynomial(z, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const V sum = fused(n, all<V>(kLog2High), fused(n, all<V>(kLog2Low), fused(s, rest - f, f)));
  return x == 0.f ? all<V>(-INFINITY) : x < 0.f ? all<V>(NAN) : x < INFINITY ? sum : x;
}

// The second term gives back what rounding 1 + x has lost.
template <class V>
FNX_INLINE V logarithm_of_one_plus(V x) {
  const V sum = 1.f + x;
  const V lost = sum > 0.f && sum < INFINITY ? (x - (sum - 1.f)) / sum : V{};
  return logarithm(sum) + lost;
}

template <class V>
FNX_INLINE V hyperbolic_tangent(V x) {
  const V a = magnitude(x), z = a * a;
  const V series =
      polynomial(z, -0.33333328f, 0.13332757f, -0.05384935f, 0.02099087f, -0.0060887127f);
  const V far = 1.f - 2.f / (exponential(a + a) + 1.f);
  return with_sign_of(x, a < 0.625f ? fused(a * z, series, a) : far);
}

// For a >= 0. It is exp(-a^2) times a smooth function of t, and `lost` is the error of a^2.
template <class V>
FNX_INLINE V upper_tail(V a) {
  const V t = 2.f / (2.f + a), square = a * a, lost = fused(a, a, -square);
  const V smooth =
      t * polynomial(t - 0.5f, 0.51079136f, 0.6871609f, 0.5589439f, 0.14574486f, -0.17206115f,
                     -0.10297075f, 0.09793379f, 0.04610416f, -0.07035027f, 0.015436648f);
  return a > 9.f ? V{} : exponential(-square) * fused(-lost, smooth, smooth);
}

template <class V>
FNX_INLINE V error_function(V x) {
  const V a = magnitude(x);
  const V near = a * polynomial(a * a, 1.1283791f, -0.37612626f, 0.112835824f, -0.026853692f,
                                0.005188099f, -0.0008008189f, 7.847259e-05f);
  return with_sign_of(x, a < 1.f ? near : 1.f - upper_tail(a));
}

template <class V>
FNX_INLINE V complementary_error_function(V x) {
  const V tail = upper_tail(magnitude(x));
  return x < 0.f ? 2.f - tail : tail;
}

// A tie goes to the even one.
template <class V>
FNX_INLINE V nearest_integer(V x) {
  const V a = magnitude(x);
  return a < 0x1p23f ? with_sign_of(x, (a + 0x1p23f) - 0x1p23f) : x;
}

template <class V>
FNX_INLINE V rounded_down(V x) {
  const V nearest = nearest_integer(x);
  return nearest > x ? nearest - 1.f : nearest;
}

// The rest are rare, so they take one value at a time, and work in doubles.

// sin(x + quarters * pi / 2), for x >= 0. An angle is reduced in integers, as a share of a turn.
FNX_INLINE float shifted_sine(float x, unsigned quarters) {
  if (!(x < INFINITY)) return NAN;
  double r = x;
  if (x >= 0.75f) {
    constexpr uint64_t kHigh = 0x28be60db93, kMiddle = 0x91054a7f09d5f47d,
                       kLow = 0x4d377036d8a5664f;  // 2^168 / (2 pi)
    const uint32_t bits = words(x), shift = 254 - (bits >> 23);
    const uint64_t above = shift < 64 ? kMiddle : shift < 128 ? kHigh : 0;
    const uint64_t below = shift < 64 ? kLow : shift < 128 ? kMiddle : kHigh;
    const uint64_t per_unit = below >> shift % 64 | above << 1 << (63 - shift % 64);
    const uint64_t turns = ((bits & 0x7fffff) | 0x800000) * per_unit;
    const uint64_t nearest = (turns + (uint64_t(1) << 61)) >> 62;
    r = double(int64_t(turns - (nearest << 62))) * 0x1.921fb54442d18p-62;
    quarters += nearest;
  }
  const int first = quarters % 2 ? 1 : 2;  // the cosine's series, or the sine's
  double series = 1;
  FNX_UNROLLED
  for (int i = 10; i >= 0; i -= 2) series = 1 - series * (r * r / ((first + i) * (first + i + 1)));
  const float value = float(quarters % 2 ? series : r * series);
  return quarters & 2 ? -value : value;
}

FNX_INLINE float cosine(float x) { return shifted_sine(magnitude(x), 1); }
FNX_INLINE float sine(float x) { return shifted_sine(magnitude(x), words(x) & kSignBit ? 2 : 0); }

// a^y, for a positive and finite a. It is exact wherever a float can hold it.
FNX_INLINE float positive_power(float a, float y) {
  constexpr double kLog2 = 0x1.62e42fefa39efp-1;
  const int64_t bits = bits_as<int64_t>(double(a)), exponent = (bits - 0x3fe6a09e667f3bcd) >> 52;
  const double m = bits_as<double>(bits - exponent * (int64_t(1) << 52)), s = (m - 1) / (m + 1);
  double series = 0;
  for (int i = 17; i > 0; i -= 2) series = series * (s * s) + 1. / i;
  const double twos = y * (exponent + 2 * s * series / kLog2);
  if (!(fabs(twos) < 200)) return twos < 0 ? 0 : INFINITY;
  const double n = (twos + 0x1.8p52) - 0x1.8p52, r = (twos - n) * kLog2;
  series = 1;
  for (int i = 12; i > 0; --i) series = 1 + series * (r / i);
  return float(series * bits_as<double>(uint64_t(int64_t(n) + 1023) << 52));
}

// With C's special cases.
FNX_INLINE float power(float x, float y) {
  if (y == 0 || x == 1) return 1;
  const float a = magnitude(x);
  const bool is_whole = nearest_integer(y) == y;
  const bool is_odd = is_whole && nearest_integer(y / 2) != y / 2;
  if (x != x || y != y || (x < 0 && a < INFINITY && !is_whole)) return NAN;
  const float extreme = (a > 1) == (y > 0) ? INFINITY : 0;
  const float size = a == 1 ? 1 : a == 0 || a == INFINITY ? extreme : positive_power(a, y);
  return is_odd ? with_sign_of(x, size) : size;
}

}  // namespace fnx::spec
