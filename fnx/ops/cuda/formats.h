// Each stored format, decoded in a thread's registers: 32 columns of one row at a step.
#pragma once

#include "device.h"

namespace fnx::cuda {

constexpr int kStep = 32;

// A stack of matrices, whose rows are numbered through. What a format lacks is null.
struct Matrix {
  const uint8_t* data;
  const void *scales, *biases;
  const float* row_scales;
  Form form;
};

// A byte for each column. A value is (code - centre) * scale + bias, of its half of the step.
struct Codes {
  uint32_t quads[8];
  float centre, scales[2], biases[2];

  FNX_DEVICE void scale_all(float scale, float bias = 0) {
    scales[0] = scales[1] = scale;
    biases[0] = biases[1] = bias;
  }
};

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

FNX_DEVICE float float16_at(const uint8_t* bytes) { return from_float16(at<uint16_t>(bytes)); }

// The same field of each byte.
FNX_DEVICE uint32_t field(uint32_t quad, int shift, int bits) {
  return quad >> shift & 0x01010101u * ((1 << bits) - 1);
}

// Adds a field of each of 32 bytes to the codes, as their bits from `place` up.
template <int Alignment>
FNX_DEVICE void add_plane(const uint8_t* bytes, int shift, int bits, int place, Codes& codes) {
  uint32_t words[8];
  load_words<8, Alignment>(bytes, words);
#pragma unroll
  for (int i = 0; i < 8; ++i) codes.quads[i] |= field(words[i], shift, bits) << place;
}

// GGUF keeps codes 0 to 15 in the low halves of 16 bytes, and 16 to 31 in the high halves.
template <int Alignment>
FNX_DEVICE void load_nibbles(const uint8_t* bytes, Codes& codes) {
  uint32_t words[4];
  load_words<4, Alignment>(bytes, words);
#pragma unroll
  for (int i = 0; i < 8; ++i) codes.quads[i] = field(words[i % 4], i / 4 * 4, 4);
}

// Replaces each 4-bit code with that byte of a table.
FNX_DEVICE void look_up(uint4 table, float centre, Codes& codes) {
#pragma unroll
  for (uint32_t& quad : codes.quads) {
    const uint32_t nibbles = __byte_perm(quad | quad >> 4, 0, 0x4420);
    const uint32_t low = __byte_perm(table.x, table.y, nibbles & 0x7777);
    const uint32_t high = __byte_perm(table.z, table.w, nibbles & 0x7777);
    quad = __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
  }
  codes.centre = centre;
}

FNX_DEVICE void look_up_iq4(Codes& codes) {
  look_up({0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5}, 128, codes);
}

// It gives twice the values, so that they are integers.
FNX_DEVICE void look_up_fp4(Codes& codes) {
  look_up({0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608}, 12, codes);
}

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a bias, perhaps 32 fifth bits, and the nibbles.
template <int Bits, bool HasBias>
FNX_DEVICE void unpack_small_block(const uint8_t* row, int step, Codes& codes) {
  constexpr int kBytes = 2 + 2 * HasBias + 4 * Bits, kAlignment = kBytes & -kBytes;
  const uint8_t* block = row + step * kBytes;
  codes.scale_all(float16_at(block), HasBias ? float16_at(block + 2) : 0);
  codes.centre = HasBias ? 0 : 1 << (Bits - 1);
  load_nibbles<kAlignment>(block + kBytes - 16, codes);
  if constexpr (Bits == 5) {
    uint32_t fifths;
    load_words<1, HasBias ? 4 : 2>(block + kBytes - 20, &fifths);
    // The product copies four bits to each byte, each time shifted by one more.
#pragma unroll
    for (int i = 0; i < 8; ++i) codes.quads[i] |= (fifths >> 4 * i & 15) * 0x02040810 & 0x10101010;
  }
}

FNX_DEVICE void unpack_q8_0(const uint8_t* block, Codes& codes) {
  codes.scale_all(float16_at(block));
  codes.centre = 128;
  load_words<8, 2>(block + 2, codes.quads);
#pragma unroll
  for (uint32_t& quad : codes.quads) quad ^= 0x80808080;
}

// The rest of GGUF's types have blocks of 8 steps, of which these take step `s`.
FNX_DEVICE void unpack_iq4_xs(const uint8_t* block, int s, Codes& codes) {
  const uint2 head = at<uint2>(block);
  const int scale = (head.y >> 4 * s & 15) | (head.x >> (16 + 2 * s) & 3) << 4;
  codes.scale_all(from_float16(head.x) * (scale - 32));
  load_nibbles<8>(block + 8 + 16 * s, codes);
  look_up_iq4(codes);
}

// Q4_K and Q5_K: 6-bit scales and minima in 12 bytes, perhaps fifth bits, and two steps a byte.
template <int Bits>
FNX_DEVICE void unpack_affine_k(const uint8_t* block, int s, Codes& codes) {
  const uint4 head = at<uint4>(block);
  const uint32_t scales =
      s < 4 ? field(head.y, 0, 6) : field(head.w, 0, 4) | field(head.y, 6, 2) << 4;
  const uint32_t minima =
      s < 4 ? field(head.z, 0, 6) : field(head.w, 4, 4) | field(head.z, 6, 2) << 4;
  codes.scale_all(from_float16(head.x) * (scales >> s % 4 * 8 & 255),
                  -from_float16(head.x >> 16) * (minima >> s % 4 * 8 & 255));
  add_plane<16>(block + (Bits == 5 ? 48 : 16) + s / 2 * 32, s % 2 * 4, 4, 0, codes);
  if (Bits == 5) add_plane<16>(block + 16, s, 1, 4, codes);
}

FNX_DEVICE void unpack_q6_k(const uint8_t* block, int s, Codes& codes) {
  codes.centre = 32;
#pragma unroll
  for (int half = 0; half < 2; ++half)
    codes.scales[half] = float16_at(block + 208) * int8_t(block[192 + 2 * s + half]);
  add_plane<2>(block + (s / 4 * 2 + s % 2) * 32, (s & 2) * 2, 4, 0, codes);
  add_plane<2>(block + 128 + s / 4 * 32, s % 4 * 2, 2, 4, codes);
}

FNX_DEVICE void unpack_q3_k(const uint8_t* block, int s, Codes& codes) {
  codes.centre = 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = 2 * s + half;
    const int low = block[96 + i % 8] >> i / 8 * 4 & 15, high = block[104 + i % 4] >> i / 4 * 2 & 3;
    codes.scales[half] = float16_at(block + 108) * ((low | high << 4) - 32);
  }
  add_plane<2>(block + 32 + s / 4 * 32, s % 4 * 2, 2, 0, codes);
  add_plane<2>(block, s, 1, 2, codes);
}

FNX_DEVICE void unpack_q2_k(const uint8_t* block, int s, Codes& codes) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    codes.scales[half] = float16_at(block + 80) * (block[2 * s + half] & 15);
    codes.biases[half] = -float16_at(block + 82) * (block[2 * s + half] >> 4);
  }
  add_plane<4>(block + 16 + s / 4 * 32, s % 4 * 2, 2, 0, codes);
}

// Codes with the lowest bits first, as MLX, FP8 and NVFP4 store them.
template <int Bits>
FNX_DEVICE void load_packed(const uint8_t* row, int step, Codes& codes) {
  uint32_t words[Bits + 1] = {};
  load_words<Bits, Bits % 4 == 0 ? 16 : Bits % 2 == 0 ? 8 : 4>(row + step * 4 * Bits, words);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if constexpr (Bits == 8) {
      codes.quads[i] = words[i];
    } else if constexpr (Bits == 4) {
      const uint32_t even = field(words[i / 2], 0, 4), odd = field(words[i / 2], 4, 4);
      codes.quads[i] = __byte_perm(even, odd, i % 2 ? 0x7362 : 0x5140);
    } else {
      const int word = 4 * Bits * i / 32, shift = 4 * Bits * i % 32;
      const uint32_t four = (words[word] | uint64_t(words[word + 1]) << 32) >> shift;
#pragma unroll
      for (int j = 0; j < 4; ++j) codes.quads[i] |= (four >> Bits * j & ((1 << Bits) - 1)) << 8 * j;
    }
  }
}

// The code in one column, for rows and groups that do not fill steps.
FNX_DEVICE uint32_t packed_code(const uint8_t* row, int bits, int column) {
  const int byte = column * bits / 8, shift = column * bits % 8;
  return (row[byte] | (shift + bits > 8 ? row[byte + 1] << 8 : 0)) >> shift & ((1 << bits) - 1);
}

FNX_DEVICE void apply_levels(const Form& form, Codes& codes) {
  if (form.levels == Levels::kCentred) codes.centre = 1 << (form.bits - 1);
  if (form.levels == Levels::kIQ4) look_up_iq4(codes);
  if (form.levels == Levels::kFP4) look_up_fp4(codes);
}

FNX_DEVICE void load_factors(const Matrix& matrix, Index row, int column, float& scale,
                             float& bias) {
  const Form& form = matrix.form;
  const unsigned group = form.group;
  const Index i = row * (unsigned(form.inputs) / group) + unsigned(column) / group;
  scale = Floats{matrix.scales, form.type}[i] * (form.levels == Levels::kFP4 ? 0.5f : 1);
  if (matrix.row_scales) scale *= matrix.row_scales[row];
  bias = matrix.biases ? Floats{matrix.biases, form.type}[i] : 0;
}

template <bool IsFP8>
FNX_DEVICE float level(const Codes& codes, int column) {
  const uint32_t quad = codes.quads[column / 4];
  if (IsFP8) return from_fp8(quad >> column % 4 * 8 & 255);
  // A byte in the low bits of 2^23 is a float, for less than a conversion costs.
  return __uint_as_float(__byte_perm(quad, 0x4b000000, 0x7440 + column % 4)) -
         (0x800000 + codes.centre);
}

template <bool IsFP8>
FNX_DEVICE void scale_levels(const Codes& codes, float* out) {
#pragma unroll
  for (int i = 0; i < kStep; ++i)
    out[i] = fmaf(level<IsFP8>(codes, i), codes.scales[i / 16], codes.biases[i / 16]);
}

// A column at a time. The values move down by one at each turn, so that they stay in registers.
FNX_DEVICE void decode_irregular(const Matrix& matrix, Index row, int step, float* out) {
  const Form& form = matrix.form;
#pragma unroll 1
  for (int column = step * kStep; column < (step + 1) * kStep; ++column) {
    float value = 0, scale, bias;
    if (column < form.inputs) {
      Codes codes = {};
      codes.quads[0] = packed_code(matrix.data + row * form.row_bytes, form.bits, column);
      apply_levels(form, codes);
      load_factors(matrix, row, column, scale, bias);
      value = form.levels == Levels::kFP8 ? level<true>(codes, 0) : level<false>(codes, 0);
      value = fmaf(value, scale, bias);
    }
#pragma unroll
    for (int i = 0; i < kStep; ++i) out[i] = i + 1 < kStep ? out[i + 1] : value;
  }
}

FNX_DEVICE Codes unpack(const Matrix& matrix, Index row, int step) {
  const Form& form = matrix.form;
  const uint8_t* bytes = matrix.data + row * form.row_bytes;
  const int block = step / 8, s = step % 8;
  Codes codes = {};
  // clang-format off
  switch (form.encoding) {
    case Encoding::kQ4_0: unpack_small_block<4, false>(bytes, step, codes); break;
    case Encoding::kQ4_1: unpack_small_block<4, true>(bytes, step, codes); break;
    case Encoding::kQ5_0: unpack_small_block<5, false>(bytes, step, codes); break;
    case Encoding::kQ5_1: unpack_small_block<5, true>(bytes, step, codes); break;
    case Encoding::kQ8_0: unpack_q8_0(bytes + step * 34, codes); break;
    case Encoding::kQ2_K: unpack_q2_k(bytes + block * 84, s, codes); break;
    case Encoding::kQ3_K: unpack_q3_k(bytes + block * 110, s, codes); break;
    case Encoding::kQ4_K: unpack_affine_k<4>(bytes + block * 144, s, codes); break;
    case Encoding::kQ5_K: unpack_affine_k<5>(bytes + block * 176, s, codes); break;
    case Encoding::kQ6_K: unpack_q6_k(bytes + block * 210, s, codes); break;
    case Encoding::kIQ4_XS: unpack_iq4_xs(bytes + block * 136, s, codes); break;
    case Encoding::kIQ4_NL: unpack_small_block<4, false>(bytes, step, codes); look_up_iq4(codes); break;
    default:
      switch (form.bits) {
        case 2: load_packed<2>(bytes, step, codes); break;
        case 3: load_packed<3>(bytes, step, codes); break;
        case 4: load_packed<4>(bytes, step, codes); break;
        case 5: load_packed<5>(bytes, step, codes); break;
        case 6: load_packed<6>(bytes, step, codes); break;
        default: load_packed<8>(bytes, step, codes);
      }
      apply_levels(form, codes);
      load_factors(matrix, row, step * kStep, codes.scales[0], codes.biases[0]);
      codes.scale_all(codes.scales[0], codes.biases[0]);
      if (form.group == 16) load_factors(matrix, row, step * kStep + 16, codes.scales[1], codes.biases[1]);
  }
  // clang-format on
  return codes;
}

FNX_DEVICE bool fills_steps(const Form& form) {
  const bool has_loader = form.bits != 1 && form.bits != 7;
  return has_loader && form.inputs % kStep == 0 && (form.group == 16 || form.group % kStep == 0);
}

// Columns past the row's end are zeros.
FNX_DEVICE void decode(const Matrix& matrix, Index row, int step, float* out) {
  const Form& form = matrix.form;
#pragma unroll
  for (int i = 0; i < kStep; ++i) out[i] = 0;
  if (step * kStep >= form.inputs) return;
  if (form.encoding == Encoding::kPlain) {
#pragma unroll
    for (int i = 0; i < kStep; i += 8)
      Floats{matrix.data, form.type}.load_8(row, form.inputs, step * kStep + i, out + i);
  } else if (form.encoding == Encoding::kPacked && !fills_steps(form)) {
    decode_irregular(matrix, row, step, out);
  } else {
    const Codes codes = unpack(matrix, row, step);
    form.levels == Levels::kFP8 ? scale_levels<true>(codes, out) : scale_levels<false>(codes, out);
  }
}

// Rows of a matrix as floats, a step for each thread.
struct Decode : Kernel {
  Matrix matrix;
  float* out;

  FNX_DEVICE void operator()(Block) const {
    const Form& form = matrix.form;
    const int steps = pieces(form.inputs, kStep), step = item() % steps;
    const Index row = item() / steps;
    if (row >= form.outputs) return;
    float values[kStep];
    decode(matrix, row, step, values);
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      if (step * kStep + i >= form.inputs) continue;
      const float value = form.rounds_inputs ? low_bfloat16(to_bfloat16s(values[i], 0)) : values[i];
      out[row * form.inputs + step * kStep + i] = value;
    }
  }
};

}  // namespace fnx::cuda
