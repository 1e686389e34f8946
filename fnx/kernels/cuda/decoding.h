// Any stored format, decoded in a thread's registers: 32 columns of one row at a step.
#pragma once

#include "../spec/product.h"
#include "device.h"

namespace fnx::cuda {

// A stack of matrices, whose rows are numbered through. What a format lacks is null.
struct Matrix {
  const uint8_t* data;
  const uint8_t *scales, *biases;
  const float* row_scales;
  Form form;
  FNX_FIELDS(data, scales, biases, row_scales, form)

  FNX_DEVICE MatrixRows part() const { return {data, scales, biases, row_scales, 1}; }
};

namespace formats {

// With the widest loads that an address which is a multiple of `Alignment` allows.
template <int Count, int Alignment>
FNX_DEVICE void load_words(const uint8_t* bytes, uint32_t* words) {
  if constexpr (Alignment == 16) {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const uint4 four = at<uint4>(bytes + 4 * i);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  } else if constexpr (Alignment == 8) {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const uint2 two = at<uint2>(bytes + 4 * i);
      words[i] = two.x, words[i + 1] = two.y;
    }
  } else if constexpr (Alignment == 1) {
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i)
      words[i / 4] = (i % 4 ? words[i / 4] : 0) | uint32_t(bytes[i]) << i % 4 * 8;
  } else if (Alignment == 4 || reinterpret_cast<uintptr_t>(bytes) % 4 == 0) {
#pragma unroll
    for (int i = 0; i < Count; ++i) words[i] = at<uint32_t>(bytes + 4 * i);
  } else {
    uint32_t low = at<uint16_t>(bytes);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const uint8_t* later = bytes + 4 * i + 2;
      const uint32_t next = i + 1 < Count ? at<uint32_t>(later) : at<uint16_t>(later);
      words[i] = low | next << 16;
      low = next >> 16;
    }
  }
}

// Replaces each byte, which must be below 16, by that entry of the table.
template <class Entries>
FNX_DEVICE uint32_t look_up(Entries, uint32_t quad) {
  constexpr uint32_t kWords[] = {Entries::word(0), Entries::word(1), Entries::word(2),
                                 Entries::word(3)};
  const uint32_t nibbles = __byte_perm(quad | quad >> 4, 0, 0x4420);
  const uint32_t low = __byte_perm(kWords[0], kWords[1], nibbles & 0x7777);
  const uint32_t high = __byte_perm(kWords[2], kWords[3], nibbles & 0x7777);
  return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

#include "../formats/one_row.h"

}  // namespace formats

using formats::kStep;
using formats::Unpacked;

// Returns false for a form that has no format. A missing bias is -0, which keeps a zero's sign.
FNX_DEVICE bool unpack(const Form& form, const MatrixRows& part, Index row, int step,
                       Unpacked& found) {
  return formats::with_format(form, [&](auto format) {
    using Format = decltype(format);
    found = formats::unpack_step<Format>(form, part, row, step);
    if (Format::kIsPacked ? !part.biases : !Format::kHasBias)
      found.biases[0] = found.biases[1] = -0.f;
  });
}

template <bool IsFP8>
FNX_DEVICE void scale_levels(const Unpacked& codes, float row_scale, float* out) {
#pragma unroll
  for (int i = 0; i < kStep; ++i) {
    const uint32_t quad = codes.quads[i / 4];
    // A byte in the low bits of 2^23 is a float, for less than a conversion costs.
    const float level = IsFP8 ? from_fp8(quad >> i % 4 * 8 & 255)
                              : __uint_as_float(__byte_perm(quad, 0x4b000000, 0x7440 + i % 4)) -
                                    (0x800000 + codes.centre);
    out[i] = spec::dequantised(level, codes.scales[i / 16], row_scale, codes.biases[i / 16]);
  }
}

// A column at a time. The values move down by one at each turn, so that they stay in registers.
FNX_DEVICE void decode_irregular(const Form& form, const MatrixRows& part, Index row, int step,
                                 float* out) {
#pragma unroll
  for (int i = 0; i < kStep; ++i) out[i] = 0;
#pragma unroll 1
  for (int column = step * kStep; column < (step + 1) * kStep; ++column) {
    float value = 0;
    if (column < form.inputs) {
      const formats::Factors factors = formats::factors_at(form, part, row, column);
      const int code = formats::code_at(form.bits, part.data + row * form.row_bytes, column);
      value = spec::dequantised(formats::level_of(form.levels, form.bits, code), factors.scale,
                                part.scale_of(row), part.biases ? factors.bias : -0.f);
    }
#pragma unroll
    for (int i = 0; i < kStep; ++i) out[i] = i + 1 < kStep ? out[i + 1] : value;
  }
}

// Of plain weights or of inputs, rounded as the form asks.
FNX_DEVICE void load_step(Floats array, const Form& form, Index row, int step, float* out) {
#pragma unroll
  for (int i = 0; i < kStep; i += 8) array.load_8(row, form.inputs, step * kStep + i, out + i);
  if (!form.rounds_inputs || array.type == Float::kBF16) return;
#pragma unroll
  for (int i = 0; i < kStep; ++i) out[i] = rounded_if(true, out[i]);
}

// Columns past the row's end are zeros.
FNX_DEVICE void decode(const Form& form, const MatrixRows& part, Index row, int step, float* out) {
  if (form.encoding == Encoding::kPlain)
    return load_step({part.data, form.type}, form, row, step, out);
  // A step would take the row's scale into its own, and has no place for FP4's negative zero.
  const MatrixRows unscaled = {part.data, part.scales, part.biases, nullptr, 1};
  const bool is_fp4 = form.encoding == Encoding::kPacked && form.levels == Levels::kFP4;
  const float row_scale = part.scale_of(row);
  Unpacked codes;
  if (form.levels == Levels::kFP8 && formats::fills_steps(form)) {
    codes = formats::unpack_step<formats::Packed<8>>(form, unscaled, row, step);
    if (!part.biases) codes.biases[0] = codes.biases[1] = -0.f;
    scale_levels<true>(codes, row_scale, out);
  } else if (!is_fp4 && unpack(form, unscaled, row, step, codes)) {
    scale_levels<false>(codes, row_scale, out);
  } else {
    decode_irregular(form, part, row, step, out);
  }
}

// Rows of a matrix as floats, a step for each thread.
struct Decode : Kernel {
  Matrix matrix;
  float* out;
  FNX_FIELDS(matrix, out)

  FNX_DEVICE void operator()(Block block) const {
    const Form& form = matrix.form;
    const int steps = pieces(form.inputs, kStep), step = block.item() % steps;
    const Index row = block.item() / steps;
    if (row >= form.outputs) return;
    float values[kStep];
    decode(form, matrix.part(), row, step, values);
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      if (step * kStep + i >= form.inputs) continue;
      out[row * form.inputs + step * kStep + i] = rounded_if(form.rounds_inputs, values[i]);
    }
  }
};

}  // namespace fnx::cuda
