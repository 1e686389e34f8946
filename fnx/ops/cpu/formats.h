// Each quantised format, unpacked from its own bytes: a tile of rows, 32 columns at a step.

// A value is (code - the format's centre) * scale + bias.
struct Codes {
  Words quads[8];
  Vec scales[2], biases[2];  // of each half; only the first unless the format is split
};

// `kLanes` rows of a part, `apart` from each other. Past the part's end, the last row is repeated.
struct Tile {
  const Form& form;
  const Part& part;
  Index first, apart, last, steps;

  Index row(int lane) const { return std::min(first + lane * apart, last); }

  Rows rows(const uint8_t* start, Index row_bytes) const {
    Rows found;
    for (int lane = 0; lane < kLanes; ++lane) found.at[lane] = start + row(lane) * row_bytes;
    return found;
  }

  Rows data() const { return rows(part.data, form.row_bytes); }
};

constexpr uint32_t kEachByte = 0x01010101;

// The same field of each byte.
FNX_INLINE Words field(Words quad, int shift, int bits) {
  return quad >> shift & kEachByte * ((1 << bits) - 1);
}

// One field of each lane, as a float.
FNX_INLINE Vec number(Words word, int shift, int bits) {
  return to_floats(Ints(word >> shift & ((1 << bits) - 1)));
}

FNX_INLINE Vec signed_byte(Words word, int byte) {
  return to_floats(Ints(word << (24 - 8 * byte)) >> 24);
}

FNX_INLINE Vec low_float16(Words word) {
  return from_float16(__builtin_convertvector(word, Halves));
}

// GGUF keeps codes 0 to 15 in the low halves of 16 bytes, and 16 to 31 in the high halves.
FNX_INLINE void load_nibbles(const Rows& rows, Index offset, Codes& codes) {
  Words both[4];
  load_quads(rows, offset, both);
  for (int i = 0; i < 8; ++i) codes.quads[i] = field(both[i % 4], i / 4 * 4, 4);
}

FNX_INLINE void load_32_bytes(const Rows& rows, Index offset, Words* quads) {
  load_quads(rows, offset, quads);
  load_quads(rows, offset + 16, quads + 4);
}

// What the products must know of a format. A split one has a scale for every 16 columns.
template <int Largest, int Centre, bool HasBias, bool IsSplit, int StepBytes>
struct Traits {
  static constexpr int kLargest = Largest, kStepBytes = StepBytes;
  static constexpr bool kHasOffset = HasBias || Centre != 0, kHasBias = HasBias;
  static constexpr bool kIsInterleaved = false;
  static float centre(const Form&) { return Centre; }
  static bool is_split(const Form&) { return IsSplit; }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a bias, perhaps 32 fifth bits, and the nibbles.
template <int Bits, bool HasBias, int Bytes = 2 + 2 * HasBias + 4 * Bits>
struct SmallBlocks : Traits<(1 << Bits) - 1, HasBias ? 0 : 1 << (Bits - 1), HasBias, false, Bytes> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    uint32_t spreader = 0x02040810;
    asm("" : "+r"(spreader));  // or the compiler turns each product into six slower instructions
    for (Index at = 0; at < tile.steps * Bytes; at += Bytes) {
      Codes codes = {};
      Words head[4];
      if (HasBias) {
        load_quads(rows, at, head);
        codes.scales[0] = low_float16(head[0]);
        codes.biases[0] = low_float16(head[0] >> 16);
      } else {
        codes.scales[0] = load_float16(rows, at);
      }
      load_nibbles(rows, at + Bytes - 16, codes);
      if (Bits == 5) {
        const Words fifths = HasBias ? head[1] : load_word(rows, at + 2);
        // The product copies four bits to each byte, each time shifted by one more.
        for (int i = 0; i < 8; ++i)
          codes.quads[i] |= (fifths >> 4 * i & 15) * spreader & 16 * kEachByte;
      }
      use(codes);
    }
  }
};

struct Q8_0 : Traits<kSigned, 0, false, false, 34> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    for (Index at = 0; at < tile.steps * 34; at += 34) {
      Codes codes = {};
      codes.scales[0] = load_float16(rows, at);
      load_32_bytes(rows, at + 2, codes.quads);
      use(codes);
    }
  }
};

struct IQ4_NL : Traits<kSigned, 0, false, false, 18> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    for (Index at = 0; at < tile.steps * 18; at += 18) {
      Codes codes = {};
      codes.scales[0] = load_float16(rows, at);
      load_nibbles(rows, at + 2, codes);
      for (Words& quad : codes.quads) quad = look_up(kIQ4Levels, quad);
      use(codes);
    }
  }
};

// The rest of GGUF's types have blocks of 8 steps, whose small scales are multiples of one float.
struct IQ4_XS : Traits<kSigned, 0, false, false, 17> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    for (Index at = 0; at < tile.steps * 17; at += 136) {
      const Vec scale = load_float16(rows, at);
      const Words high = load_word(rows, at) >> 16, low = load_word(rows, at + 4);
#pragma GCC unroll 1
      for (int s = 0; s < 8; ++s) {
        Codes codes = {};
        codes.scales[0] = scale * (number((low >> 4 * s & 15) | high >> 2 * s << 4, 0, 6) - 32);
        load_nibbles(rows, at + 8 + 16 * s, codes);
        for (Words& quad : codes.quads) quad = look_up(kIQ4Levels, quad);
        use(codes);
      }
    }
  }
};

// Q4_K and Q5_K: 6-bit scales and minima in 12 bytes, perhaps fifth bits, and two steps a byte.
template <int Bits, int Bytes = 16 + 32 * Bits>
struct AffineK : Traits<(1 << Bits) - 1, 0, true, false, Bytes / 8> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    for (Index at = 0; at < tile.steps / 8 * Bytes; at += Bytes) {
      Words head[4], fifths[8] = {};
      load_quads(rows, at, head);
      const Vec scale = low_float16(head[0]), minimum = -low_float16(head[0] >> 16);
      const Words scales[] = {field(head[1], 0, 6), field(head[3], 0, 4) | field(head[1], 6, 2)
                                                                               << 4};
      const Words minima[] = {field(head[2], 0, 6), field(head[3], 4, 4) | field(head[2], 6, 2)
                                                                               << 4};
      if (Bits == 5) load_32_bytes(rows, at + 16, fifths);
#pragma GCC unroll 1
      for (int pair = 0; pair < 4; ++pair) {
        Words both[8];
        load_32_bytes(rows, at + Bytes - 128 + 32 * pair, both);
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; ++odd) {
          const int s = 2 * pair + odd;
          Codes codes = {};
          codes.scales[0] = scale * number(scales[pair / 2], s % 4 * 8, 8);
          codes.biases[0] = minimum * number(minima[pair / 2], s % 4 * 8, 8);
          for (int i = 0; i < 8; ++i)
            codes.quads[i] = field(both[i], 4 * odd, 4) | field(fifths[i], s, 1) << 4;
          use(codes);
        }
      }
    }
  }
};

struct Q6_K : Traits<63, 32, false, true, 27> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    for (Index at = 0; at < tile.steps / 8 * 210; at += 210) {
      const Vec scale = load_float16(rows, at + 208);
      Words scales[4], low[4][8], high[2][8];
      load_quads(rows, at + 192, scales);
      for (int i = 0; i < 4; ++i) load_32_bytes(rows, at + 32 * i, low[i]);
      for (int i = 0; i < 2; ++i) load_32_bytes(rows, at + 128 + 32 * i, high[i]);
#pragma GCC unroll 8
      for (int s = 0; s < 8; ++s) {
        Codes codes = {};
        for (int half = 0; half < 2; ++half)
          codes.scales[half] = scale * signed_byte(scales[s / 2], s % 2 * 2 + half);
        for (int i = 0; i < 8; ++i) {
          codes.quads[i] = field(low[s / 4 * 2 + s % 2][i], (s & 2) * 2, 4) |
                           field(high[s / 4][i], s % 4 * 2, 2) << 4;
        }
        use(codes);
      }
    }
  }
};

struct Q3_K : Traits<7, 4, false, true, 14> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    for (Index at = 0; at < tile.steps / 8 * 110; at += 110) {
      const Vec scale = load_float16(rows, at + 108);
      Words tail[4], scales[4], thirds[8], low[2][8];
      load_quads(rows, at + 92, tail);  // its last 12 bytes are the scales
      for (int i = 0; i < 4; ++i)
        scales[i] = field(tail[1 + i % 2], i / 2 * 4, 4) | field(tail[3], 2 * i, 2) << 4;
      load_32_bytes(rows, at, thirds);
      for (int i = 0; i < 2; ++i) load_32_bytes(rows, at + 32 + 32 * i, low[i]);
#pragma GCC unroll 1
      for (int s = 0; s < 8; ++s) {
        Codes codes = {};
        for (int half = 0; half < 2; ++half)
          codes.scales[half] = scale * (number(scales[s / 2], s % 2 * 16 + 8 * half, 8) - 32);
        for (int i = 0; i < 8; ++i)
          codes.quads[i] = field(low[s / 4][i], s % 4 * 2, 2) | field(thirds[i], s, 1) << 2;
        use(codes);
      }
    }
  }
};

struct Q2_K : Traits<3, 0, true, true, 11> {
  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Rows rows = tile.data();
    for (Index at = 0; at < tile.steps / 8 * 84; at += 84) {
      const Vec scale = load_float16(rows, at + 80), minimum = -load_float16(rows, at + 82);
      Words scales[4], packed[2][8];
      load_quads(rows, at, scales);
      for (int i = 0; i < 2; ++i) load_32_bytes(rows, at + 16 + 32 * i, packed[i]);
#pragma GCC unroll 1
      for (int s = 0; s < 8; ++s) {
        Codes codes = {};
        for (int half = 0; half < 2; ++half) {
          codes.scales[half] = scale * number(scales[s / 2], s % 2 * 16 + 8 * half, 4);
          codes.biases[half] = minimum * number(scales[s / 2], s % 2 * 16 + 8 * half + 4, 4);
        }
        for (int i = 0; i < 8; ++i) codes.quads[i] = field(packed[s / 4][i], s % 4 * 2, 2);
        use(codes);
      }
    }
  }
};

// A tile's scales or biases, a vector for each group. Those that a format lacks are zeros.
inline void load_factors(const Tile& tile, const uint8_t* stored, Vec* out) {
  const Form& form = tile.form;
  const Index groups = form.inputs / form.group, row_bytes = form.scale_bytes();
  if (!stored) return void(std::fill_n(out, groups, Vec{}));
  const Rows rows = tile.rows(stored, row_bytes);
  for (const uint8_t* row : rows.at) {
    const uint8_t* later = row + (tile.apart > 1 ? 2 : kLanes) * row_bytes;
    for (Index at = 0; at < row_bytes; at += 64) __builtin_prefetch(later + at);
  }
  Index g = 0;
  for (; form.type == Float::kBF16 && g + 8 <= groups; g += 8) {  // several at once cost less
    Words pairs[4];
    load_quads(rows, 2 * g, pairs);
    for (int i = 0; i < 8; ++i)
      out[g + i] = Vec(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
  for (; form.float_bytes() == 1 && g + 16 <= groups; g += 16) {
    Words fours[4];
    load_quads(rows, g, fours);
    for (int i = 0; i < 16; ++i)
      out[g + i] =
          from_narrow(form.type, __builtin_convertvector(fours[i / 4] >> i % 4 * 8 & 255, Halves));
  }
  for (; g < groups; ++g) {
    out[g] = form.float_bytes() == 4 ? Vec(load_word(rows, 4 * g))
             : form.float_bytes() == 2
                 ? from_narrow(form.type, gather<Halves, uint16_t>(rows, 2 * g))
                 : from_narrow(form.type, gather<Halves, uint8_t>(rows, g));
  }
}

// Codes with the lowest bits first and their scales apart, as MLX, NVFP4 and MXFP4 store them.
// `kUnsigned` stands for centred codes too.
template <int Bits, Levels Kind = Levels::kUnsigned>
struct Packed {
  static constexpr int kLargest = Bits == 8 || Kind == Levels::kIQ4 ? kSigned
                                  : Kind == Levels::kFP4            ? 24
                                                                    : (1 << Bits) - 1;
  static constexpr int kStepBytes = 4 * Bits;
  static constexpr bool kHasOffset = true, kHasBias = true;
  // Of every 8 columns, one quad has the even ones and the next the odd ones.
  static constexpr bool kIsInterleaved = Bits == 4;

  static float centre(const Form& form) {
    if (Kind == Levels::kFP4) return 12;
    return (form.levels == Levels::kCentred ? 1 << (Bits - 1) : 0) - (Bits == 8 ? 128 : 0);
  }

  static bool is_split(const Form& form) { return form.group == 16; }

  template <class Use>
  FNX_INLINE static void unpack(const Tile& tile, Use& use) {
    const Form& form = tile.form;
    const Index groups = form.inputs / form.group;
    static thread_local Scratch scratch;
    Vec *scales = scratch.of<Vec>(2 * groups), *biases = scales + groups;
    load_factors(tile, tile.part.scales, scales);
    load_factors(tile, tile.part.biases, biases);
    Vec row_scales = {};
    for (int lane = 0; lane < kLanes; ++lane)
      row_scales[lane] = tile.part.scale_of(tile.row(lane)) * (Kind == Levels::kFP4 ? 0.5f : 1);

    const Rows rows = tile.data();
    const Index split = is_split(form), steps_per_group = split ? 1 : form.group / 32;
    for (Index g = 0, at = 0; g < groups; g += 1 + split) {
      Codes codes = {{},
                     {scales[g] * row_scales, scales[g + split] * row_scales},
                     {biases[g], biases[g + split]}};
      for (Index s = 0; s < steps_per_group; ++s, at += kStepBytes) {
        load_codes(rows, at, codes.quads);
        use(codes);
      }
    }
  }

 private:
  FNX_INLINE static void load_codes(const Rows& rows, Index at, Words* quads) {
    if constexpr (Bits == 8) {
      load_32_bytes(rows, at, quads);
      for (int i = 0; i < 8; ++i) quads[i] ^= 128 * kEachByte;
    } else if constexpr (Bits == 4) {
      Words both[4];
      load_quads(rows, at, both);
      for (int i = 0; i < 8; ++i) {
        quads[i] = field(both[i / 2], i % 2 * 4, 4);
        if (Kind != Levels::kUnsigned)
          quads[i] = look_up(Kind == Levels::kFP4 ? kFP4Levels : kIQ4Levels, quads[i]);
      }
    } else {
      Words words[Bits + 1] = {};
      if constexpr (Bits > 4) {
        load_quads(rows, at, words);
        load_quads(rows, at + 4 * (Bits - 4), words + Bits - 4);
      } else {
        for (int i = 0; i < Bits; ++i) words[i] = load_word(rows, at + 4 * i);
      }
      constexpr uint32_t kTwo = (1 << 2 * Bits) - 1, kOneOfEachTwo = ((1 << Bits) - 1) * 0x00010001;
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const int word = 4 * Bits * i / 32, shift = 4 * Bits * i % 32;
        Words four = words[word] >> shift;
        if (shift + 4 * Bits > 32) four |= words[word + 1] << (32 - shift);
        const Words twos = (four & kTwo) | (four << (16 - 2 * Bits) & kTwo << 16);
        quads[i] = (twos & kOneOfEachTwo) | (twos << (8 - Bits) & kOneOfEachTwo << 8);
      }
    }
  }
};

// Calls run(format) with the one that unpacks `form`, and returns whether there is one.
template <class Run>
bool with_format(const Form& form, const Run& run) {
  // clang-format off
  switch (form.encoding) {
    case Encoding::kPlain: return false;
    case Encoding::kQ4_0: return run(SmallBlocks<4, false>{}), true;
    case Encoding::kQ4_1: return run(SmallBlocks<4, true>{}), true;
    case Encoding::kQ5_0: return run(SmallBlocks<5, false>{}), true;
    case Encoding::kQ5_1: return run(SmallBlocks<5, true>{}), true;
    case Encoding::kQ8_0: return run(Q8_0{}), true;
    case Encoding::kQ2_K: return run(Q2_K{}), true;
    case Encoding::kQ3_K: return run(Q3_K{}), true;
    case Encoding::kQ4_K: return run(AffineK<4>{}), true;
    case Encoding::kQ5_K: return run(AffineK<5>{}), true;
    case Encoding::kQ6_K: return run(Q6_K{}), true;
    case Encoding::kIQ4_NL: return run(IQ4_NL{}), true;
    case Encoding::kIQ4_XS: return run(IQ4_XS{}), true;
    case Encoding::kPacked: break;
  }
  const bool fills_steps = form.inputs % 32 == 0 && (form.group == 16 || form.group % 32 == 0);
  if (!fills_steps || form.levels == Levels::kFP8 || form.rows_per_scale > 1) return false;
  if (form.levels == Levels::kFP4) return run(Packed<4, Levels::kFP4>{}), true;
  if (form.levels == Levels::kIQ4) return run(Packed<4, Levels::kIQ4>{}), true;
  switch (form.bits) {
    case 2: return run(Packed<2>{}), true;
    case 3: return run(Packed<3>{}), true;
    case 4: return run(Packed<4>{}), true;
    case 5: return run(Packed<5>{}), true;
    case 6: return run(Packed<6>{}), true;
    case 8: return run(Packed<8>{}), true;
    default: return false;
  }
  // clang-format on
}
