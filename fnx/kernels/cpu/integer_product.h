// Under bfloat16: codes times inputs that are rounded to 8 bits, with integer instructions.

// What is added to a value's code times its scale.
FNX_INLINE Vec offset_of(const Codes& codes, int half, float centre, bool has_bias) {
  const Vec of_centre = codes.scales[half] * -centre;
  return !has_bias ? of_centre : centre ? codes.biases[half] + of_centre : codes.biases[half];
}

// Adds one step to each tile's sum for each token. Here the codes' biases are whole offsets.
template <int kLargest, bool HasOffset, int Tiles, int Tokens>
FNX_INLINE void add_step(const Codes* codes, const Step* const (&steps)[Tokens], bool is_split,
                         Vec (&sums)[Tiles][Tokens]) {
  Ints dots[Tiles][Tokens] = {};
  const auto add_group = [&](int half) __attribute__((always_inline)) {
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i) {
      const int tile = i % Tiles, t = i / Tiles;
      Vec& sum = sums[tile][t];
      if (HasOffset)
        sum = fused_multiply_add(codes[tile].biases[half], splat(steps[t]->sums[half]), sum);
      sum = fused_multiply_add(to_floats(std::exchange(dots[tile][t], Ints{})),
                               codes[tile].scales[half], sum);
    }
  };
  add_dots<kLargest>(codes, steps, 0, dots);
  if (is_split) add_group(0);
  add_dots<kLargest>(codes, steps, 1, dots);
  is_split ? add_group(1) : add_group(0);
}

// For many tokens: some steps are unpacked into the first cache, and the tokens pass in groups.
template <int kLargest, bool HasOffset, bool IsSplit>
struct ManyTokens {
  static constexpr int kTiles = kLanes == 16 ? 2 : 1, kTokens = 4;  // which fill the registers

  static constexpr Index kRun = 2 * kStepsTogether;

  static void sum_tiles(const AnyFormat& format, const Task& task, const Tile* tiles, Index count,
                        Sums* sums) {
    const Index all = tiles->form.inputs / kStep, tokens = task.tokens;
    in_tiles<kTiles>(0, count, [&](Index tile, auto together) {
      Codes codes[kRun * together];
      for (int i = 0; i < together; ++i) std::fill_n(sums[tile + i], tokens, Vec{});
      for (Index first = 0; first < all; first += kRun) {
        const Index some = std::min(kRun, all - first);
        for (int i = 0; i < together; ++i)
          format.unpack(tiles[tile + i], first, some, codes + i, together);
        for (Index i = 0; HasOffset && format.centre && i < some * together; ++i) {
          for (int half = 0; half <= IsSplit; ++half)
            codes[i].biases[half] = offset_of(codes[i], half, format.centre, format.has_bias);
        }
        in_tiles<kTokens>(0, tokens, [&](Index token, auto size) {
          add_steps<together, size>(codes, first, some, task, token, sums + tile);
        });
      }
    });
  }

 private:
  template <int Tiles, int Tokens>
  [[gnu::noinline]] static void add_steps(const Codes* codes, Index first, Index count,
                                          const Task& task, Index token, Sums* sums) {
    const Step *own[Tokens], *next[Tokens];
    for (int t = 0; t < Tokens; ++t) {
      const Index later = token + Tokens + t;
      own[t] = after_unit<Step>(task, token + t) + first;
      next[t] = later < task.tokens ? after_unit<Step>(task, later) + first
                                    : after_unit<Step>(task, t) + first + count;
    }
    Vec held[Tiles][Tokens];
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i)
      held[i / Tokens][i % Tokens] = sums[i / Tokens][token + i % Tokens];
    for (Index s = 0; s < count; ++s, codes += Tiles) {
      add_step<kLargest, HasOffset>(codes, own, IsSplit, held);
      for (int t = 0; t < Tokens; ++t) ++own[t], __builtin_prefetch(next[t]++);
    }
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i)
      sums[i / Tokens][token + i % Tokens] = held[i / Tokens][i % Tokens];
  }
};

template <class Format>
struct IntegerProduct {
  static constexpr Index kMostTokens = kTokensPerTask;
  static Index rows_per_tile(Index) { return kTilesTogether * kLanes; }
  static Index input_bytes(const Form& form) {
    return kUnitBytes + round_up(form.inputs / kStep * sizeof(Step), 64);
  }

  static void prepare(const Form& form, const float* x, char* prepared) {
    const Rounding rounding = {std::min(32767, INT32_MAX / (32 * 127 * Format::kLargest)),
                               is_split<Format>(form), Format::kOrder};
    Step* steps = reinterpret_cast<Step*>(prepared + kUnitBytes);
    *reinterpret_cast<float*>(prepared) = round_inputs(x, form.inputs, rounding, steps);
  }

  static void run(const Form& form, const Task& task) {
    const AnyFormat format = any_format(form);
    const auto many =
        is_split<Format>(form) ? Many<kMayBeSplit>::sum_tiles : Many<Format::kIsSplit>::sum_tiles;
    for_each_tile(form, task, [&](const Tile* tiles, Index count, Sums* sums) {
      if constexpr (kHasVectors) {
        const auto few = task.tokens == 1 ? sum_few<true> : sum_few<false>;
        for (Index i = 0; task.tokens <= kFewTokens && i < count; ++i) few(tiles[i], task, sums[i]);
        if (task.tokens <= kFewTokens) return;
      }
      many(format, task, tiles, count, sums);
    });
  }

 private:
  static constexpr bool kHasOffset = Format::kHasBias || Format::kCentre;
  static constexpr bool kMayBeSplit = Format::kIsSplit || Format::kIsPacked;
  template <bool IsSplit>
  using Many = ManyTokens<class_of(Format::kLargest), kHasOffset, IsSplit>;

  // For a few tokens the codes stay in registers, so that the arithmetic overlaps the reading. So
  // does a lone token's sum.
  template <bool IsAlone>
  [[gnu::noinline]] static void sum_few(const Tile& tile, const Task& task, Vec* sums) {
    // Signed codes cost AVX2 some work that tokens can share.
    constexpr int kTogether = kLanes == 8 && Format::kLargest == kSigned ? 4 : 1;
    const float centre = centre_of<Format>(tile.form);
    const bool has_halves = is_split<Format>(tile.form);
    Vec only_sum[1][1] = {};
    const Index tokens = task.tokens;
    const char* const* inputs = task.inputs;
    const Step* only[] = {after_unit<Step>(task, 0)};
    std::fill_n(sums, tokens, Vec{});
    Index at = kUnitBytes;
    auto add = [&](Codes codes) __attribute__((always_inline)) {
      FNX_UNROLLED
      for (int i = 0; i < 8; ++i) codes.quads[i] = for_dots<Format::kLargest>(codes.quads[i]);
      for (int half = 0; half < 2; ++half)
        codes.biases[half] = offset_of(codes, half, centre, Format::kHasBias);
      if constexpr (IsAlone) {
        add_step<Format::kLargest, kHasOffset>(&codes, only, has_halves, only_sum);
        ++only[0];
      } else {
        in_tiles<kTogether>(
            0, tokens, [&](Index first, auto size) __attribute__((always_inline)) {
              const Step* steps[size];
              for (int t = 0; t < size; ++t)
                steps[t] = reinterpret_cast<const Step*>(inputs[first + t] + at);
              add_step<Format::kLargest, kHasOffset>(
                  &codes, steps, has_halves, *reinterpret_cast<Vec(*)[1][size]>(sums + first));
            });
        at += sizeof(Step);
      }
    };
    for_each_step<Format>(tile, 0, tile.form.inputs / kStep, add);
    if (IsAlone) *sums = only_sum[0][0];
  }
};
