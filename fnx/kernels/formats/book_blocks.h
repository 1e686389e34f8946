// GGUF's types whose blocks hold indices into a code book. An entry stands for 8 values (IQ1, IQ2)
// or 4 (IQ3), and has in 16 bits the rank of each among the book's levels. So a lane holds a
// "pair": two indices, two entries, or a byte of signs for each.

// The field at the bottom of each lane, and the one above it.
FNX_INLINE Words pair_of(Words word, int bits) {
  const uint32_t mask = (1 << bits) - 1;
  return (word & mask) | (word << (16 - bits) & mask << 16);
}

// Seven signs imply the eighth, which makes an even number of them negative.
FNX_INLINE Words with_eighth_signs(Words pair) {
  constexpr int kOdd = 128;
  using Parities = Table<0, kOdd, kOdd, 0, kOdd, 0, 0, kOdd, kOdd, 0, 0, kOdd, 0, kOdd, kOdd, 0>;
  return pair | look_up(Parities{}, (pair ^ pair >> 4) & 15 * kEachHalf);
}

// 2 n + 1, for a field n.
FNX_INLINE Vec odd(Words word, int shift, int bits) {
  return to_floats(Ints((word >> shift << 1 & ((2 << bits) - 1)) | 1));
}

template <int Centre, int... kMagnitudes>
FNX_INLINE auto with_signs(Table<kMagnitudes...>) {
  // A sign is the bit above a rank, so IQ2's three levels need a fourth.
  if constexpr (sizeof...(kMagnitudes) == 3) {
    return Table<(Centre + kMagnitudes)..., 0, (Centre - kMagnitudes)...>{};
  } else {
    return Table<(Centre + kMagnitudes)..., (Centre - kMagnitudes)...>{};
  }
}

// Two pairs of entries make a step. `Largest` is that of the magnitudes.
template <class Listed, int Largest = Listed::Book::kLargest>
struct IQ2 : Format<Listed, 2 * Largest, Largest> {
  static constexpr Order kOrder = kByFours;

  FNX_INLINE static Codes codes_of(Words (&pairs)[2], const Words (&signs)[2]) {
    look_up_pairs<typename Listed::Book>(pairs);
    Codes codes = {};
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const Words by_byte = (signs[i / 4] | signs[i / 4] << 4) << 2;
      codes.quads[i] = field(pairs[i / 4], i % 4 * 2, 2) | (by_byte >> i % 4 & 4 * kEachByte);
    }
    look_up_all(with_signs<Largest>(typename Listed::Book::Levels{}), codes);
    return codes;
  }
};

// A step has a word of four indices, and a word of four times seven signs and a scale.
struct IQ2_XXS : IQ2<listed::IQ2_XXS> {
  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Words words[2];
    block.load(2 + 8 * s, words);
    Words pairs[] = {pair_of(words[0], 8), pair_of(words[0] >> 16, 8)};
    const Words signs[] = {with_eighth_signs(pair_of(words[1], 7)),
                           with_eighth_signs(pair_of(words[1] >> 14, 7))};
    Codes codes = codes_of(pairs, signs);
    codes.scales[0] = block.float16(0) * 0.125f * odd(words[1], 28, 4);
    return codes;
  }
};

// Each index has 9 bits, and seven signs above them. The scales follow.
struct IQ2_XS : IQ2<listed::IQ2_XS> {
  static constexpr bool kIsSplit = true;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Words words[2], pairs[2], signs[2];
    block.load(2 + 8 * s, words);
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half) {
      pairs[half] = words[half] & 511 * kEachHalf;
      signs[half] = with_eighth_signs(words[half] >> 9 & 127 * kEachHalf);
    }
    Codes codes = codes_of(pairs, signs);
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half)
      codes.scales[half] = block.float16(0) * 0.125f * odd(block.byte(66 + s), 4 * half, 4);
    return codes;
  }
};

// The indices' low bytes, the signs, two more bits of each index, and the scales.
struct IQ2_S : IQ2<listed::IQ2_S> {
  static constexpr bool kIsSplit = true;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    const Words low = block.word(2 + 4 * s), all_signs = block.word(34 + 4 * s);
    const Words high = block.byte(66 + s) << 8 | block.byte(66 + s) << 22;
    Words pairs[2], signs[2];
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half) {
      pairs[half] = pair_of(low >> 16 * half, 8) | (high >> 4 * half & 0x300 * kEachHalf);
      signs[half] = pair_of(all_signs >> 16 * half, 8);
    }
    Codes codes = codes_of(pairs, signs);
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half)
      codes.scales[half] = block.float16(0) * 0.125f * odd(block.byte(74 + s), 4 * half, 4);
    return codes;
  }
};

// Four pairs of entries make a step: of each half, the first and third entry, and then the others.
template <class Listed, int Largest = Listed::Book::kLargest>
struct IQ3 : Format<Listed, 2 * Largest, Largest> {
  static constexpr Order kOrder = 0x028a'139b'46ce'57df;

  template <class Block>
  FNX_INLINE static void load_low_bytes(const Block& block, int s, Words (&pairs)[4]) {
    Words words[2];
    block.load(2 + 8 * s, words);
    FNX_UNROLLED
    for (int i = 0; i < 4; ++i) pairs[i] = words[i / 2] >> i % 2 * 8 & 255 * kEachHalf;
  }

  FNX_INLINE static Codes codes_of(Words (&pairs)[4], const Words (&signs)[2]) {
    look_up_pairs<typename Listed::Book>(pairs);
    Codes codes = {};
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const Words by_byte = signs[i / 4] | signs[i / 4] << 6;
      const int column = (i & 2) * 2 + i % 2;  // of the quad's first byte
      const Words own = column < 3 ? by_byte << (3 - column) : by_byte >> (column - 3);
      codes.quads[i] = field(pairs[i / 2], i % 2 * 4, 3) | (own & 8 * kEachByte);
    }
    look_up_all(with_signs<Largest>(typename Listed::Book::Levels{}), codes);
    return codes;
  }
};

// The indices, and for each step a word of four times seven signs and a scale.
struct IQ3_XXS : IQ3<listed::IQ3_XXS> {
  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Words pairs[4];
    load_low_bytes(block, s, pairs);
    const Words rest = block.word(66 + 4 * s);
    const Words signs[] = {with_eighth_signs(pair_of(rest, 7)),
                           with_eighth_signs(pair_of(rest >> 14, 7))};
    Codes codes = codes_of(pairs, signs);
    codes.scales[0] = block.float16(0) * 0.25f * odd(rest, 28, 4);
    return codes;
  }
};

// The indices' low bytes, a ninth bit of each, the signs, and the scales.
struct IQ3_S : IQ3<listed::IQ3_S> {
  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Words pairs[4];
    load_low_bytes(block, s, pairs);
    const Words ninths = block.byte(66 + s) << 8 | block.byte(66 + s) << 22;
    FNX_UNROLLED
    for (int i = 0; i < 4; ++i) pairs[i] |= ninths >> (i / 2 * 4 + i % 2) & 256 * kEachHalf;
    const Words all_signs = block.word(74 + 4 * s);
    const Words signs[] = {pair_of(all_signs, 8), pair_of(all_signs >> 16, 8)};
    Codes codes = codes_of(pairs, signs);
    codes.scales[0] = block.float16(0) * odd(block.word(106), 4 * s, 4);
    return codes;
  }
};

// The ranks in IQ1's book, whose levels are -1, 0 and 1. `high` has three more bits of each index.
template <class Book>
FNX_INLINE Codes ternary_codes(Words low_bytes, const Words (&high)[2]) {
  Words pairs[2];
  FNX_UNROLLED
  for (int half = 0; half < 2; ++half)
    pairs[half] = pair_of(low_bytes >> 16 * half, 8) | (high[half] << 8 & 0x700 * kEachHalf);
  look_up_pairs<Book>(pairs);
  Codes codes = {};
  FNX_UNROLLED
  for (int i = 0; i < 8; ++i) codes.quads[i] = field(pairs[i / 4], i % 4 * 2, 2);
  return codes;
}

// The indices' low bytes, and 16 bits for each step: the rest of its indices, a scale, and whether
// its levels are lowered by an eighth or raised.
struct IQ1_S : Format<listed::IQ1_S, 2, 1> {
  static constexpr bool kHasBias = true;
  static constexpr Order kOrder = kByFours;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    const Words rest = block.half(34 + 2 * s), spread = rest | rest << 13;
    const Words high[] = {spread, spread >> 6};
    Codes codes = ternary_codes<Book>(block.word(2 + 4 * s), high);
    codes.scales[0] = block.float16(0) * odd(rest, 12, 3);
    codes.biases[0] = codes.scales[0] * as_floats(rest >> 15 << 31 | 0x3e000000);
    return codes;
  }
};

// The indices' low bytes, a nibble for each with three more bits and whether it is lowered, and the
// scales. Since each entry has an eighth of its own, the codes count in eighths.
struct IQ1_M : Format<listed::IQ1_M, 18, 9> {
  static constexpr bool kIsSplit = true;
  static constexpr Order kOrder = kByFours;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    const Words nibbles = block.half(32 + 2 * s);
    const Words high[] = {pair_of(nibbles, 4), pair_of(nibbles >> 8, 4)};
    Codes codes = ternary_codes<Book>(block.word(4 * s), high);
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const Words is_raised = ~high[i / 4] >> 2 & 2 * kEachHalf;
      codes.quads[i] = codes.quads[i] << 3 | is_raised | is_raised << 8;
    }
    // The block's float16 is spread over the highest four bits of the scales' four halves.
    Words words[2];
    block.load(48, words);
    const Words tops = (words[0] >> 12 & 15 * kEachHalf) | (words[1] >> 4 & 0xf00 * kEachHalf);
    const Vec eighth = low_float16(tops | tops >> 12) * 0.125f;
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half)
      codes.scales[half] = eighth * odd(block.half(48 + s / 2 * 2), s % 2 * 6 + 3 * half, 3);
    return codes;
  }
};
