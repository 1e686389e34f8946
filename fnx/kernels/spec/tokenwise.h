// The instructions of a token's program, which `fnx/translation` writes.
//
// A cell has 32 bits. Integers pass as the bits of floats, and truth is the integer 0 or 1.
#pragma once

#include "elementary.h"
#include "opcodes.h"
#include "sums.h"

namespace fnx::spec {

// Towards zero. NaN gives 0, and what is out of range the nearest end.
template <class V>
FNX_INLINE IntsOf<V> to_integer(V x) {
  const IntsOf<V> zero = {}, inside = Lanes<V>::truncated(magnitude(x) < 0x1p31f ? x : V{});
  return x >= 0x1p31f ? zero + INT32_MAX : x <= -0x1p31f ? zero + INT32_MIN : inside;
}

template <class V>
FNX_INLINE V lanewise(Op op, V a, V b, V c) {
  const WordsOf<V> none = {}, shift = words(b);
  const V yes = bits_as<V>(none + 1), no = {};
  // clang-format off
  switch (op) {
    case Op::kSelect: return words(a) != 0 ? c : b;
    case Op::kAdd: return a + b;
    case Op::kSubtract: return a - b;
    case Op::kMultiply: return a * b;
    case Op::kDivide: return a / b;
    case Op::kFused: return fused(a, b, c);
    case Op::kMax: return larger(a, b);
    case Op::kMin: return -larger(-a, -b);
    case Op::kNegate: return -a;
    case Op::kAbs: return magnitude(a);
    case Op::kSign: return a > 0.f ? all<V>(1) : a < 0.f ? all<V>(-1) : a;
    case Op::kNearest: return nearest_integer(a);
    case Op::kFloor: return rounded_down(a);
    case Op::kEqual: return a == b ? yes : no;
    case Op::kUnequal: return a != b ? yes : no;
    case Op::kLess: return a < b ? yes : no;
    case Op::kAtMost: return a <= b ? yes : no;
    case Op::kSqrt: return Lanes<V>::root(a);
    case Op::kExp: return exponential(a);
    case Op::kSigmoid: return sigmoid(a);
    case Op::kLog: return logarithm(a);
    case Op::kLog1p: return logarithm_of_one_plus(a);
    case Op::kTanh: return hyperbolic_tangent(a);
    case Op::kErf: return error_function(a);
    case Op::kErfc: return complementary_error_function(a);
    case Op::kFromInteger: return Lanes<V>::to_floats(ints(a));
    case Op::kToInteger: return bits_as<V>(to_integer(a));
    case Op::kOrdered: return bits_as<V>(ordered(a));
    case Op::kIntegerEqual: return ints(a) == ints(b) ? yes : no;
    case Op::kIntegerLess: return ints(a) < ints(b) ? yes : no;
    case Op::kIntegerAdd: return bits_as<V>(words(a) + words(b));
    case Op::kIntegerSubtract: return bits_as<V>(words(a) - words(b));
    case Op::kIntegerMultiply: return bits_as<V>(words(a) * words(b));
    case Op::kAnd: return bits_as<V>(words(a) & words(b));
    case Op::kOr: return bits_as<V>(words(a) | words(b));
    case Op::kXor: return bits_as<V>(words(a) ^ words(b));
    case Op::kShiftLeft: return bits_as<V>(shift < 32 ? words(a) << (shift & 31) : none);
    case Op::kShiftRight: return bits_as<V>(shift < 32 ? words(a) >> (shift & 31) : none);
    case Op::kShiftRightSigned:
      return bits_as<V>(ints(a) >> bits_as<IntsOf<V>>(shift < 32 ? shift : none + 31));
    default: return a;
  }
  // clang-format on
}

// Dividing by zero gives all ones, as in XLA.
FNX_INLINE float quotient(int64_t a, int64_t b) { return bits_as<float>(uint32_t(b ? a / b : -1)); }

FNX_INLINE float elementwise(Op op, float a, float b, float c) {
  // clang-format off
  switch (op) {
    case Op::kSin: return sine(a);
    case Op::kCos: return cosine(a);
    case Op::kPower: return power(a, b);
    case Op::kIntegerDivide: return quotient(ints(a), ints(b));
    case Op::kUnsignedDivide: return quotient(words(a), words(b));
    default: return lanewise(op, a, b, c);
  }
  // clang-format on
}

// Of one row. Only a dot depends on the order of its terms.
template <class A, class B>
FNX_INLINE float reduced(Op op, Index count, const A& a, const B& b) {
  if (op == Op::kDot) return interleaved_sum(count, a, b);
  uint32_t sum = 0;
  int32_t best = INT32_MIN;
  for (Index k = 0; k < count; ++k) {
    const int32_t key = op == Op::kLargest ? ordered(a(k)) : ints(a(k));
    sum += key;
    best = key > best ? key : best;
  }
  if (op == Op::kLargest) return unordered(best);
  return op == Op::kIntegerSum ? bits_as<float>(sum) : bits_as<float>(best);
}

// Two more move data. `kBest` gives the places of a row's highest integers, in the order of
// `rank_of`. `kTake` gives the cells of its second input at the places in its first.

}  // namespace fnx::spec
