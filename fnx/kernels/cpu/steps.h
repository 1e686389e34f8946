// Running a format over a tile, a step at a time.

// One block of each of a tile's rows. It is transposed once, so that each row has a lane.
template <class Format>
class Block {
 public:
  FNX_INLINE explicit Block(const EvenRows& rows) {
    // Some words are read twice rather than any past the block's end.
    if constexpr (kWords >= 4) {
      FNX_UNROLLED
      for (int i = 0; i < kWords; i += 4) {
        const int first = std::min(i, kWords - 4);
        load_quads(rows, kFirst + 4 * first, words_ + first);
      }
    } else {
      for (int i = 0; i < kWords; ++i) words_[i] = load_word(rows, kFirst + 4 * i);
    }
    constexpr int kRestAt = kFirst ? 0 : 4 * kWords;
    if (Format::kBytes % 4 == 1) rest_ = gather<Halves, uint8_t>(rows, kRestAt);
    if (Format::kBytes % 4 == 2) rest_ = load_halves(rows, kRestAt);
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

constexpr int kRunSteps = spec::kProductRun / kStep;

// Calls use(codes) for `count` steps from `first` on, both of which are whole blocks. After each
// run of them, and after the last, it calls end_run().
template <class Format, class Use, class EndRun>
FNX_INLINE void for_each_step(const Tile& tile, Index first, Index count, Use& use,
                              const EndRun& end_run) {
  constexpr int kSteps = Format::kValues / kStep;
  const Form& form = tile.form;
  EvenRows rows = {tile.data.first + first / kSteps * Format::kBytes, tile.data.stride};
  const Index ahead = tile.ahead, split = is_split<Format>(form);
  const Index steps_per_group = Format::kIsPacked && !split ? form.group / kStep : 1;
  const Index groups = Format::kIsPacked ? form.inputs / form.group : 0;
  const Vec* scales =
      Format::kIsPacked ? tile.factors + (first << split) / steps_per_group : nullptr;
  Index in_group = first % steps_per_group;
  for (Index done = kSteps; done <= count; done += kSteps, rows.first += Format::kBytes) {
    const Block<Format> block(rows);
    FNX_UNROLLED  // so that each place and shift in a block is a constant
        for (int s = 0; s < kSteps; ++s) {
      look_ahead<Format>(rows, ahead, s);
      Codes codes = Format::step(block, s);
      if constexpr (Format::kIsPacked) {
        for (int half = 0; half < 2; ++half) {
          codes.scales[half] = scales[half * split];
          codes.biases[half] = scales[half * split + groups];
        }
        if (++in_group == steps_per_group) {
          scales += 1 + split;
          in_group = 0;
        }
      }
      use(codes);
    }
    if (done % kRunSteps == 0 || done == count) end_run();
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
  for_each_step<Format>(tile, first, count, store, [] {});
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
      if (!format.is_split) {
        codes->scales[1] = codes->scales[0];
        codes->biases[1] = codes->biases[0];
      }
      use(*codes, format.centre + 128 * format.is_signed);
    }
  }
}
