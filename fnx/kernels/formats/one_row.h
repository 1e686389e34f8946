// The formats for one row at a time, as a thread of a card and the host's plain code read them.
//
// It is included in a namespace that has defined `look_up` and `load_words<Count, Alignment>`.

using Words = uint32_t;
using Ints = int32_t;
using Vec = float;

FNX_INLINE float to_floats(int32_t value) { return value; }
FNX_INLINE float as_floats(uint32_t bits) { return bits_as<float>(bits); }
FNX_INLINE float low_float16(uint32_t word) { return from_float16(word); }

template <class Book, int Count>
FNX_INLINE void look_up_pairs(uint32_t (&pairs)[Count]) {
  const uint16_t* entries = Book::entries();
  FNX_UNROLLED
  for (int i = 0; i < Count; ++i)
    pairs[i] = entries[pairs[i] & 0xffff] | uint32_t(entries[pairs[i] >> 16]) << 16;
}

#include "formats.h"

template <class Format>
struct Block {
  const uint8_t* bytes;

  // Several words must begin at a multiple of their size, as far as the blocks themselves do.
  template <int Count>
  FNX_INLINE void load(int at, uint32_t (&words)[Count]) const {
    constexpr int kEither = Format::kBytes | 4 * Count | 16;
    load_words<Count, kEither & -kEither>(bytes + at, words);
  }

  FNX_INLINE uint32_t word(int at) const {
    uint32_t one[1];
    load(at, one);
    return one[0];
  }

  FNX_INLINE uint32_t byte(int at) const { return bytes[at]; }
  FNX_INLINE uint32_t half(int at) const { return read<uint16_t>(bytes + at); }
  FNX_INLINE float float16(int at) const { return from_float16(half(at)); }
};

struct Factors {
  float scale, bias;
};

// Of one group of packed codes, before any row scale.
FNX_INLINE Factors factors_at(const Form& form, const MatrixRows& part, Index row,
                              unsigned column) {
  const unsigned width = form.group * form.groups_per_scale;
  const unsigned count = (unsigned(form.inputs) + width - 1) / width, group = column / width;
  const Index own = form.rows_per_scale > 1 ? unsigned(row) / unsigned(form.rows_per_scale) : row;
  const float scale = float_at(form.type, part.scales, own * count + group);
  if (!part.biases) return {scale, 0};
  if (form.offsets == Offsets::kBiases)
    return {scale, float_at(form.type, part.biases, own * count + group)};
  const unsigned bits = form.bits, bit = row * bits;
  const int zero = form.offsets == Offsets::kZeroBytes
                       ? int8_t(part.biases[row * count + group]) + (1 << (bits - 1))
                       : read<uint32_t>(part.biases + 4 * (bit / 32 * count + group)) >> bit % 32 &
                             ((1 << bits) - 1);
  return {scale, -scale * zero};
}

// One column's packed code. This serves any width of row and of group.
FNX_INLINE int code_at(int bits, const uint8_t* row, int column) {
  const int byte = column * bits / 8, shift = column * bits % 8;
  return (row[byte] | (shift + bits > 8 ? row[byte + 1] << 8 : 0)) >> shift & ((1 << bits) - 1);
}

FNX_INLINE float level_of(Levels levels, int bits, int code) {
  if (levels == Levels::kUnsigned) return code;
  if (levels == Levels::kCentred) return code - (1 << (bits - 1));
  if (levels == Levels::kFP8) return from_fp8(code);
  if (levels == Levels::kIQ4) return int8_t(look_up(listed::IQ4Levels{}, code));
  return int8_t(look_up(listed::DoubledFP4Levels{}, code & 7)) * (code & 8 ? -0.5f : 0.5f);
}

// A step of any format in one shape: unsigned codes in their columns' order, and both halves'
// factors.
struct Unpacked : Codes {
  float centre;
};

template <class Format>
FNX_INLINE Unpacked unpack_step(const Form& form, const MatrixRows& part, Index row, int step) {
  constexpr int kSteps = Format::kValues / kStep;
  const uint8_t* bytes = part.data + row * form.row_bytes + step / kSteps * Format::kBytes;
  Codes codes = Format::step(Block<Format>{bytes}, step % kSteps);
  const bool has_signed_codes = Format::kLargest == kSigned;
  Unpacked found = {{}, centre_of<Format>(form) + 128 * has_signed_codes};
  FNX_UNROLLED
  for (int place = 0; place < kStep; ++place) {
    const int column = column_at(Format::kOrder, place);
    const uint32_t quad = codes.quads[place / 4] ^ 128 * kEachByte * has_signed_codes;
    if (Format::kOrder == kInOrder)
      found.quads[place / 4] = quad;
    else
      found.quads[column / 4] |= (quad >> place % 4 * 8 & 255) << column % 4 * 8;
  }
  FNX_UNROLLED
  for (int half = 0; half < 2; ++half) {
    if constexpr (Format::kIsPacked) {
      if (!half || is_split<Format>(form)) {
        const Factors factors = factors_at(form, part, row, step * kStep + 16 * half);
        codes.scales[half] = factors.scale * (part.scale_of(row) * scales_factor(form));
        codes.biases[half] = factors.bias;
      }
    }
    const bool is_own = half && is_split<Format>(form);
    found.scales[half] = is_own ? codes.scales[1] : codes.scales[0];
    found.biases[half] = is_own ? codes.biases[1] : codes.biases[0];
  }
  return found;
}
