// What a formula may ask of its type `V`, which is one float here and a vector in `cpu/`.
//
// Every operation is IEEE 754's, and rounds to the nearest. docs/arithmetic.md is this folder in
// words.
#pragma once

#include "../arithmetic.h"

namespace fnx {

template <class V>
struct Lanes;

template <>
struct Lanes<float> {
  using Ints = int32_t;
  using Words = uint32_t;

  FNX_INLINE static float to_floats(Ints value) { return float(value); }
  FNX_INLINE static Ints truncated(float value) { return Ints(value); }
  FNX_INLINE static bool any(bool truth) { return truth; }
  FNX_INLINE static float root(float value) { return sqrtf(value); }

  FNX_INLINE static float fused(float a, float b, float c) {
#if defined(__CUDACC__) || defined(FNX_EMULATED) || defined(__FMA__) || defined(__aarch64__)
    return fmaf(a, b, c);
#else
    // A double holds the product exactly. An inexact sum is moved to its odd neighbour, so that
    // rounding it again to a float cannot meet a false tie.
    const double product = double(a) * b, sum = product + c, part = sum - product;
    const double error = (product - (sum - part)) + (c - part);
    const uint64_t bits = bits_as<uint64_t>(sum), is_inexact = fabs(error) > 0;
    const uint64_t is_too_large = (bits ^ bits_as<uint64_t>(error)) >> 63 & is_inexact;
    return float(bits_as<double>((bits - is_too_large) | is_inexact));
#endif
  }
};

}  // namespace fnx

namespace fnx::spec {

template <class V>
using IntsOf = typename Lanes<V>::Ints;
template <class V>
using WordsOf = typename Lanes<V>::Words;

constexpr uint32_t kSignBit = 0x80000000;
constexpr float kLeastNormal = 0x1p-126f;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits

// clang-format off
template <class V> FNX_INLINE V all(float value) { return value - V{}; }
template <class V> FNX_INLINE WordsOf<V> words(V x) { return bits_as<WordsOf<V>>(x); }
template <class V> FNX_INLINE IntsOf<V> ints(V x) { return bits_as<IntsOf<V>>(x); }
template <class V> FNX_INLINE V magnitude(V x) { return bits_as<V>(words(x) & ~kSignBit); }
// clang-format on

// a * b + c, rounded once. The compiler is told to make none of its own.
template <class V>
FNX_INLINE V fused(V a, V b, V c) {
  return Lanes<V>::fused(a, b, c);
}

template <class V>
FNX_INLINE V with_sign_of(V sign, V x) {
  return bits_as<V>(words(magnitude(x)) | (words(sign) & kSignBit));
}

// A NaN on either side gives NaN.
template <class V>
FNX_INLINE V larger(V a, V b) {
  return a > b || a != a ? a : b;
}

// Integers in the floats' order. -0 is below 0, and NaN, whose bits differ between processors, is
// above all.
template <class V>
FNX_INLINE IntsOf<V> ordered(V x) {
  const IntsOf<V> bits = ints(x);
  return x != x ? IntsOf<V>{} + INT32_MAX : bits ^ (bits >> 31 & INT32_MAX);
}

FNX_INLINE float unordered(int32_t key) { return bits_as<float>(key ^ (key >> 31 & INT32_MAX)); }

// A key and its place in one number. A higher key ranks higher, and among equals a lower place.
using Rank = uint64_t;

FNX_INLINE Rank rank_of(int32_t key, int32_t id) {
  return Rank(uint32_t(key) ^ kSignBit) << 32 | ~uint32_t(id);
}

FNX_INLINE Rank rank_of(float score, int32_t id) { return rank_of(ordered(score), id); }
FNX_INLINE int32_t id_of(Rank rank) { return ~uint32_t(rank); }
FNX_INLINE float score_of(Rank rank) { return unordered(uint32_t(rank >> 32) ^ kSignBit); }

}  // namespace fnx::spec
