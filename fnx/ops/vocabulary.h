// What Python tells the kernels of every back end: how a matrix is stored, and what to compute.
#pragma once

#include <cstdint>

namespace fnx {

using Index = int64_t;

// `forms.py` lists the members of these three in the same order.
enum class Float : Index { kF32, kBF16, kF16, kFP8, kE8M0 };
enum class Levels : Index { kUnsigned, kCentred, kFP8, kFP4, kIQ4 };  // what a code stands for
// clang-format off
enum class Encoding : Index {
  kPlain, kPacked,  // floats; or codes with the lowest bits first, and scales apart
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS
};
// clang-format on

// How each matrix [outputs, inputs] of a stack is stored.
struct Form {
  Index count, outputs, inputs, row_bytes;
  Encoding encoding;
  Float type;           // of plain values, or else of packed codes' scales and biases
  Index rounds_inputs;  // false only for float32
  Index bits, group;    // this and the rest are for packed codes
  Levels levels;
  Index rows_per_scale, groups_per_scale;  // 1, but for the blocks of a mapped FP8 matrix
  Index parts;  // of equal size, into which a mapped matrix's rows are cut

  Index float_bytes() const { return type == Float::kF32 ? 4 : type >= Float::kFP8 ? 1 : 2; }
  Index scale_bytes() const {
    return encoding == Encoding::kPacked ? inputs / group * float_bytes() : 0;
  }
};

// Arithmetic on one token's arrays; see `instructions.py`.
// clang-format off
enum class Op : int32_t {
  kCopy, kFromInteger, kAdd, kSubtract, kMultiply, kDivide, kMax, kMin, kNegate, kAbs, kSign,
  kEqual, kUnequal, kLess, kAtMost, kSelect, kSqrt, kRsqrt, kExp, kLogistic, kLog1p, kSin, kCos,
  kSum, kLargest, kTopK
};
// clang-format on

}  // namespace fnx
