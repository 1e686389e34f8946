// What Python tells the kernels of a matrix. `fnx/storage/forms.py` is the other side.
#pragma once

#include "../vocabulary.h"

namespace fnx {

// Up to 16 signed bytes.
template <int... kEntries>
struct Table {
  // Entries 4 i to 4 i + 3, and zeros past the last.
  FNX_INLINE static constexpr uint32_t word(int i) {
    constexpr int kAll[16] = {kEntries...};
    uint32_t four = 0;
    for (int j = 0; j < 4; ++j) four |= uint32_t(kAll[4 * i + j] & 255) << 8 * j;
    return four;
  }
};

}  // namespace fnx

// `table.py` writes it for each build: the enums, each block type's sizes, and the code books.
#include "format_table.h"

namespace fnx {

// How each matrix [outputs, inputs] of a stack is stored.
struct Form {
  Index count, outputs, inputs, row_bytes;
  Encoding encoding;    // plain floats, packed codes with their scales apart, or GGUF's blocks
  Float type;           // of plain values, or else of packed codes' scales and biases
  Index rounds_inputs;  // false only for float32
  Index bits, group;    // this and the next are for packed codes
  Levels levels;        // what a code stands for
  // The rest is for mapped matrices, which are read as their files have them.
  Index rows_per_scale, groups_per_scale;  // 1, but for FP8's blocks
  Offsets offsets;  // biases, or zero points: signed bytes, or codes packed down the columns
  Index parts;      // of equal size, into which the rows are cut

  FNX_INLINE Index float_bytes() const {
    return type == Float::kF32 ? 4 : type >= Float::kFP8 ? 1 : 2;
  }
  FNX_INLINE Index scale_bytes() const {
    return encoding == Encoding::kPacked ? inputs / group * float_bytes() : 0;
  }
};

// Consecutive rows. What a format lacks is null.
struct MatrixRows {
  const uint8_t *data, *scales, *biases;
  const float* row_scales;
  float row_scale;  // of all rows, where they have none of their own

  FNX_INLINE float scale_of(Index row) const { return row_scales ? row_scales[row] : row_scale; }
};

}  // namespace fnx
