// Running a format over a tile of rows, a step at a time.

// `kLanes` rows of a part, `apart` from each other. Past `last`, the factors of that row repeat.
struct Tile {
  const Form& form;
  const Part& part;
  Index first, apart, last;
  EvenRows data;
  Index ahead;         // how far past each row's place its bytes are asked for
  const Vec* factors;  // of packed codes: a vector of scales for each group, and then the biases

  Index row(int lane) const { return std::min(first + lane * apart, last); }

  Rows rows(const uint8_t* start, Index row_bytes) const {
    Rows found;
    for (int lane = 0; lane < kLanes; ++lane) found.starts[lane] = start + row(lane) * row_bytes;
    return found;
  }
};

// Unrolled, each place and shift in a block is a constant. Without vector instructions that gains
// little, and takes long to compile.
#if FNX_AVX2 || FNX_NEON
constexpr bool kHasVectors = true;
#define FNX_UNROLLED_STEPS FNX_UNROLLED
#else
constexpr bool kHasVectors = false;
#define FNX_UNROLLED_STEPS _Pragma("GCC unroll 1")
#endif

// One block of each of a tile's rows. It is transposed once, so that each row has a lane.
template <class Format>
class Block {
 public:
  FNX_INLINE explicit Block(const EvenRows& rows) {
    // Some words are read twice rather than any past the block's end.
    if constexpr (kWords >= 4) {
      FNX_UNROLLED
      for (int i = 0; i < kWords - 1; i += 4)
        load_quads(rows, kFirst + 4 * std::min(i, kWords - 4), words_ + std::min(i, kWords - 4));
      if (kWords % 4 == 1) load_quads(rows, kFirst + 4 * (kWords - 4), words_ + kWords - 4);
    } else {
      for (int i = 0; i < kWords; ++i) words_[i] = load_word(rows, kFirst + 4 * i);
    }
    constexpr int rest_at = kFirst ? 0 : 4 * kWords;
    if (Format::kBytes % 4 == 1) rest_ = gather<Halves, uint8_t>(rows, rest_at);
    if (Format::kBytes % 4 == 2) rest_ = gather<Halves, uint16_t>(rows, rest_at);
  }

  template <int Count>
  FNX_INLINE void load(int at, Words (&words)[Count]) const {
    FNX_UNROLLED
    for (int i = 0; i < Count; ++i) words[i] = word(at + 4 * i);
  }

  FNX_INLINE Words word(int at) const { return words_[unsigned(at - kFirst) / 4]; }
  FNX_INLINE Words byte(int at) const { return from(at) & 0xff; }
  FNX_INLINE Words half(int at) const { return from(at) & 0xffff; }
  FNX_INLINE Vec float16(int at) const {
    return is_rest(at) ? from_float16(rest_) : low_float16(from(at));
  }

 private:
  static constexpr int kFirst = Format::kFirstWord, kWords = Format::kBytes / 4;

  FNX_INLINE static bool is_rest(int at) { return at < kFirst || at >= kFirst + 4 * kWords; }
  FNX_INLINE Words from(int at) const {
    return is_rest(at) ? to_words(rest_) : word(at) >> unsigned(at - kFirst) % 4 * 8;
  }

  Words words_[kWords];
  Halves rest_ = {};  // the one or two bytes that fill no word
};

// A tile's scales or biases, a vector for each group. Those that a format lacks are zeros.
inline void load_factors(const Tile& tile, const uint8_t* stored, Vec* out) {
  const Form& form = tile.form;
  const Index groups = form.inputs / form.group, row_bytes = form.scale_bytes();
  if (!stored) return void(std::fill_n(out, groups, Vec{}));
  const Rows rows = tile.rows(stored, row_bytes);
  for (const uint8_t* row : rows.starts) {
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

// Each bias is minus its scale times the code that stands for 0.
inline void load_zero_points(const Tile& tile, const Vec* scales, Vec* biases) {
  const Form& form = tile.form;
  const Index groups = form.inputs / form.group, bits = form.bits;
  if (form.offsets == Offsets::kZeroBytes) {
    const Rows rows = tile.rows(tile.part.biases, groups);
    for (Index g = 0; g < groups; ++g)
      biases[g] =
          -scales[g] * (signed_byte(gather<Words, uint8_t>(rows, g), 0) + float(1 << (bits - 1)));
    return;
  }
  Rows rows;
  Words shifts = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    rows.starts[lane] = tile.part.biases + tile.row(lane) * bits / 32 * 4 * groups;
    shifts[lane] = tile.row(lane) * bits % 32;
  }
  const auto put = [&](Index g, Words word) {
    biases[g] = -scales[g] * number(word >> shifts, 0, bits);
  };
  Index g = 0;
  for (; g + 4 <= groups; g += 4) {
    Words words[4];
    load_quads(rows, 4 * g, words);
    for (int i = 0; i < 4; ++i) put(g + i, words[i]);
  }
  for (; g < groups; ++g) put(g, load_word(rows, 4 * g));
}

// Memory for what a tile does not read in place.
struct TileScratch {
  Scratch factors, rows;
};

inline const Vec* packed_factors(const Tile& tile, Scratch& scratch) {
  const Form& form = tile.form;
  const Index groups = form.inputs / form.group;
  Vec *scales = scratch.of<Vec>(2 * groups), *biases = scales + groups;
  load_factors(tile, tile.part.scales, scales);
  form.offsets == Offsets::kBiases ? load_factors(tile, tile.part.biases, biases)
                                   : load_zero_points(tile, scales, biases);
  Vec row_scales = {};
  for (int lane = 0; lane < kLanes; ++lane)
    row_scales[lane] = tile.part.scale_of(tile.row(lane)) * scales_factor(form);
  for (Index g = 0; g < groups; ++g) scales[g] *= row_scales;
  return scales;
}

// Rows from `first` on, but none past `last`. `ahead` is in bytes.
[[gnu::noinline]] inline Tile tile_at(const Form& form, const Part& part, Index first, Index apart,
                                      Index last, Index ahead, TileScratch& scratch) {
  const Index size = form.row_bytes;
  Tile tile = {form, part, first, apart, last, {part.data + first * size, apart * size}, ahead, {}};
  if (first + (kLanes - 1) * apart > last) {
    uint8_t* copy = scratch.rows.of<uint8_t>(kLanes * size);
    for (int lane = 0; lane < kLanes; ++lane)
      std::memcpy(copy + lane * size, part.data + tile.row(lane) * size, size);
    tile.data = {copy, size};
  }
  if (form.encoding == Encoding::kPacked) tile.factors = packed_factors(tile, scratch.factors);
  return tile;
}

// Asks for bytes before they are needed, for some rows at each step. An instruction that changed
// rows from block to block would ask for fewer, but that misleads the processor's own prefetcher.
template <class Format>
FNX_INLINE void look_ahead(EvenRows rows, Index ahead, int s) {
  constexpr int kSteps = Format::kValues / kStep, kLines = (Format::kBytes + 63) / 64 * kLanes;
  rows.first += ahead;
  FNX_UNROLLED
  for (int i = s * kLines / kSteps; i < (s + 1) * kLines / kSteps; ++i)
    __builtin_prefetch(rows[i % kLanes] + i / kLanes * 64);
}

// Calls use(codes) for `count` steps from `first` on, both of which are whole blocks.
template <class Format, class Use>
FNX_INLINE void for_each_step(const Tile& tile, Index first, Index count, Use& use) {
  constexpr int kSteps = Format::kValues / kStep;
  const Form& form = tile.form;
  EvenRows rows = {tile.data.first + first / kSteps * Format::kBytes, tile.data.stride};
  const Index ahead = tile.ahead, split = is_split<Format>(form);
  const Index steps_per_group = Format::kIsPacked && !split ? form.group / kStep : 1;
  const Index groups = Format::kIsPacked ? form.inputs / form.group : 0;
  const Vec* scales =
      Format::kIsPacked ? tile.factors + (first << split) / steps_per_group : nullptr;
  Index in_group = first % steps_per_group;
  for (Index left = count / kSteps; left; --left, rows.first += Format::kBytes) {
    const Block<Format> block(rows);
    FNX_UNROLLED_STEPS
    for (int s = 0; s < kSteps; ++s) {
      look_ahead<Format>(rows, ahead, s);
      Codes codes = Format::step(block, s);
      if constexpr (Format::kIsPacked) {
        for (int half = 0; half < 2; ++half) {
          codes.scales[half] = scales[half * split];
          codes.biases[half] = scales[half * split + groups];
        }
        if (++in_group == steps_per_group) scales += 1 + split, in_group = 0;
      }
      use(codes);
    }
  }
}

constexpr int kStepsTogether = 8;  // as in the largest block

// A format for code that is not compiled for each one, and takes its steps from memory.
struct AnyFormat {
  // It writes every `stride`th of `out`. Null if the form has no format.
  void (*unpack)(const Tile&, Index first, Index count, Codes* out, Index stride) = nullptr;
  float centre = 0;
  bool has_bias = false, is_split = false;
  bool is_signed = false;  // such codes come as `for_dots` gives them
  Order order = kInOrder;
};

template <class Format>
void unpack(const Tile& tile, Index first, Index count, Codes* out, Index stride) {
  auto store = [&](const Codes& codes) __attribute__((always_inline)) {
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) out->quads[i] = for_dots<Format::kLargest>(codes.quads[i]);
    FNX_UNROLLED
    for (int half = 0; half <= (Format::kIsSplit || Format::kIsPacked); ++half) {
      out->scales[half] = codes.scales[half];
      if (Format::kHasBias) out->biases[half] = codes.biases[half];
    }
    out += stride;
  };
  for_each_step<Format>(tile, first, count, store);
}

inline AnyFormat any_format(const Form& form) {
  AnyFormat found;
  with_format(form, [&](auto format) {
    using Format = decltype(format);
    found = {unpack<Format>,         centre_of<Format>(form),     Format::kHasBias,
             is_split<Format>(form), Format::kLargest == kSigned, Format::kOrder};
  });
  return found;
}

// Calls use(codes, centre) for each step, with unsigned codes, and both halves' scales and biases.
template <class Use>
void for_each_whole_step(const AnyFormat& format, const Tile& tile, const Use& use) {
  Codes steps[kStepsTogether];
  const Words raising = for_dots<kSigned>(Words{}) ^ 128 * kEachByte;
  for (Index first = 0, all = tile.form.inputs / kStep; first < all; first += kStepsTogether) {
    const Index count = std::min<Index>(kStepsTogether, all - first);
    format.unpack(tile, first, count, steps, 1);
    for (Codes* codes = steps; codes < steps + count; ++codes) {
      for (int i = 0; format.is_signed && i < 8; ++i) codes->quads[i] ^= raising;
      if (!format.has_bias) codes->biases[0] = codes->biases[1] = Vec{};
      if (!format.is_split)
        codes->scales[1] = codes->scales[0], codes->biases[1] = codes->biases[0];
      use(*codes, format.centre + 128 * format.is_signed);
    }
  }
}
