// Running a format over a tile of rows, a step at a time.

// `kLanes` rows of a part, `apart` from each other. Past the part's end, the last row is repeated.
struct Tile {
  const Form& form;
  const Part& part;
  Index first, apart, last;

  Index row(int lane) const { return std::min(first + lane * apart, last); }

  Rows rows(const uint8_t* start, Index row_bytes) const {
    Rows found;
    for (int lane = 0; lane < kLanes; ++lane) found.at[lane] = start + row(lane) * row_bytes;
    return found;
  }

  Rows data() const { return rows(part.data, form.row_bytes); }
};

// One block of each of a tile's rows. It is transposed once, so that each row has a lane.
template <class Format>
class Block {
 public:
  FNX_INLINE Block(const Rows& rows, Index start) {
    const Index first = start + kFirst;
    // Some words are read twice rather than any past the block's end.
    if constexpr (kWords >= 4) {
      FNX_UNROLLED
      for (int i = 0; i < kWords - 1; i += 4)
        load_quads(rows, first + 4 * std::min(i, kWords - 4), words_ + std::min(i, kWords - 4));
      if (kWords % 4 == 1) load_quads(rows, first + 4 * (kWords - 4), words_ + kWords - 4);
    } else {
      for (int i = 0; i < kWords; ++i) words_[i] = load_word(rows, first + 4 * i);
    }
    const Index rest_at = kFirst ? start : start + 4 * kWords;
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
    rows.at[lane] = tile.part.biases + tile.row(lane) * bits / 32 * 4 * groups;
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

// The scales, each times `factor` and its row's, and then as many biases.
[[gnu::noinline]] inline const Vec* packed_factors(const Tile& tile, float factor) {
  static thread_local Scratch scratch;
  const Index groups = tile.form.inputs / tile.form.group;
  Vec *scales = scratch.of<Vec>(2 * groups), *biases = scales + groups;
  load_factors(tile, tile.part.scales, scales);
  tile.form.offsets == Offsets::kBiases ? load_factors(tile, tile.part.biases, biases)
                                        : load_zero_points(tile, scales, biases);
  Vec row_scales = {};
  for (int lane = 0; lane < kLanes; ++lane)
    row_scales[lane] = tile.part.scale_of(tile.row(lane)) * factor;
  for (Index g = 0; g < groups; ++g) scales[g] *= row_scales;
  return scales;
}

// Calls use(codes) for each step. With `IsUnrolled`, every place and shift in a block is a
// constant.
template <class Format, bool IsUnrolled, class Use>
FNX_INLINE void for_each_step(const Tile& tile, Use& use) {
  constexpr int kSteps = Format::kValues / kStep;
  const Rows rows = tile.data();
  const Form& form = tile.form;
  if constexpr (Format::kIsPacked) {
    const Index groups = form.inputs / form.group;
    const Vec *scales = packed_factors(tile, Format::kScalesFactor), *biases = scales + groups;
    const Index split = is_split<Format>(form), steps_per_group = split ? 1 : form.group / kStep;
    for (Index g = 0, at = 0; g < groups; g += 1 + split) {
      for (Index s = 0; s < steps_per_group; ++s, at += Format::kBytes) {
        Codes codes = Format::step(Block<Format>(rows, at), 0);
        for (int half = 0; half < 2; ++half) {
          codes.scales[half] = scales[g + half * split];
          codes.biases[half] = biases[g + half * split];
        }
        use(codes);
      }
    }
  } else {
    for (Index at = 0, end = form.row_bytes; at < end; at += Format::kBytes) {
      const Block<Format> block(rows, at);
      if constexpr (IsUnrolled || kSteps <= 2) {
        FNX_UNROLLED
        for (int s = 0; s < kSteps; ++s) use(Format::step(block, s));
      } else {
#pragma GCC unroll 1
        for (int s = 0; s < kSteps; ++s) use(Format::step(block, s));
      }
    }
  }
}

// Asks for bytes before they are needed, a little at each step.
template <class Format>
struct Lookahead {
  static constexpr int kStepBytes =
      (Format::kBytes * kStep + Format::kValues - 1) / Format::kValues;
  const uint8_t* next;
  const Index between_lanes;
  const Index per_step;
  int lane = 0;

  explicit Lookahead(const Tile& tile)
      : next(tile.part.data + tile.first * tile.form.row_bytes +
             (tile.apart > 1 ? 512 : kLanes * tile.form.row_bytes)),
        between_lanes(tile.apart > 1 ? tile.apart * tile.form.row_bytes : 64),
        per_step(tile.apart > 1 ? kStepBytes : kLanes * kStepBytes) {}

  FNX_INLINE void step() {
    constexpr int kLines = kStepBytes > 32 ? kLanes : kLanes / 2;
#pragma GCC unroll 16
    for (int i = 0; i < kLines; ++i) __builtin_prefetch(next + (lane + i) * between_lanes);
    lane = (lane + kLines) % kLanes;
    next += per_step;
  }
};

// A format for code that is not compiled for each one, since unpacking is little of its work.
struct AnyFormat {
  using Use = std::function<void(const Codes&)>;

  void (*for_each_step)(const Tile&, const Use&) = nullptr;  // null if the form has no format
  float centre = 0;
  bool is_split = false, is_signed = false;
  Order order = kInOrder;
};

inline AnyFormat any_format(const Form& form) {
  AnyFormat found;
  with_format(form, [&](auto format) {
    using Format = decltype(format);
    const auto run = [](const Tile& tile, const AnyFormat::Use& use) {
      Lookahead<Format> lookahead(tile);
      auto ahead_and_use = [&](const Codes& codes) { lookahead.step(), use(codes); };
      for_each_step<Format, false>(tile, ahead_and_use);
    };
    found = {run, centre_of<Format>(form), is_split<Format>(form), Format::kLargest == kSigned,
             Format::kOrder};
  });
  return found;
}
