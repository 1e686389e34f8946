// Under bfloat16: codes times inputs that are rounded to 8 bits, with integer instructions.

// Adds one step to each tile's chain for each token.
template <int kLargest, int Tiles, int Tokens>
FNX_INLINE void add_step(const Codes* codes, const Step* const (&steps)[Tokens], Traits traits,
                         Vec (&sums)[Tiles][Tokens]) {
  Ints dots[Tiles][Tokens] = {};
  const auto add_group = [&](int half) __attribute__((always_inline)) {
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i) {
      const int tile = i % Tiles, t = i / Tiles;
      Vec& sum = sums[tile][t];
      if (traits.has_bias)
        sum = spec::with_bias(sum, codes[tile].biases[half], splat(steps[t]->sums[half]));
      sum = spec::with_levels(sum, codes[tile].scales[half], std::exchange(dots[tile][t], Ints{}));
    }
  };
  add_dots<kLargest>(codes, steps, 0, traits, dots);
  if (traits.is_split) add_group(0);
  add_dots<kLargest>(codes, steps, 1, traits, dots);
  traits.is_split ? add_group(1) : add_group(0);
}

// For many tokens: a run of steps is unpacked into the first cache, and the tokens pass in groups.
template <int kLargest, bool HasBias, bool HasCentre, bool IsSplit>
struct ManyTokens {
  // AVX-512 has two ports to compute on, so there the magnitudes are worth a `Codes` of their own.
  static constexpr int kExtra = kLanes == 16 && takes_magnitudes(kLargest);
  // These fill the registers.
  static constexpr int kTiles = kExtra || (kLanes < 16 && !kSumsPairs) ? 1 : 2;
  static constexpr int kTokens = kExtra ? 8 : kSumsPairs && kLanes == 8 && kLargest < 64 ? 3 : 4;

  static void sum_tiles(const AnyFormat& format, const Task& task, const Tile* tiles, Index count,
                        Sums* sums) {
    const Index all = tiles->form.inputs / kStep, tokens = task.tokens;
    in_tiles<kTiles>(0, count, [&](Index tile, auto together) {
      Codes codes[kRunSteps * (together + kExtra)];
      for (int i = 0; i < together; ++i) std::fill_n(sums[tile + i], tokens, Vec{});
      for (Index first = 0; first < all; first += kRunSteps) {
        const Index some = std::min<Index>(kRunSteps, all - first);
        for (int i = 0; i < together; ++i)
          format.unpack(tiles[tile + i], first, some, codes + i, together + kExtra);
        for (Index s = 0; kExtra && s < some; ++s) put_magnitudes(codes + 2 * s);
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
      asm("" : "+r"(own[t]), "+r"(next[t]));  // or the compiler makes slow vector code of this
    }
    Vec held[Tiles][Tokens] = {};
    for (Index s = 0; s < count; ++s, codes += Tiles + kExtra) {
      add_step<kLargest>(codes, own, {HasBias, IsSplit, HasCentre, kExtra}, held);
      for (int t = 0; t < Tokens; ++t) ++own[t], __builtin_prefetch(next[t]++);
    }
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i)
      sums[i / Tokens][token + i % Tokens] += held[i / Tokens][i % Tokens];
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
    const Layout layout = {centre(form), is_split<Format>(form), Format::kOrder};
    Step* steps = reinterpret_cast<Step*>(prepared + kUnitBytes);
    *reinterpret_cast<float*>(prepared) = round_inputs(x, form.inputs, layout, steps);
  }

  static void run(const Form& form, const Task& task) {
    const AnyFormat format = any_format(form);
    const auto many = centre(form) ? many_for<kMayHaveCentre>(form) : many_for<kHasCentre>(form);
    const SumFew few = few_for(task.tokens);
    for_each_tile(form, task, [&](const Tile* tiles, Index count, Sums* sums) {
      if (!few) return many(format, task, tiles, count, sums);
      for (Index i = 0; i < count; ++i) few(tiles[i], task, sums[i]);
    });
  }

 private:
  static constexpr int kRaising = raising_of(Format::kLargest);
  static constexpr bool kHasCentre = Format::kCentre || kRaising;
  static constexpr bool kMayHaveCentre = kHasCentre || Format::kIsPacked;
  static constexpr bool kMayBeSplit = Format::kIsSplit || Format::kIsPacked;

  static int32_t centre(const Form& form) { return int32_t(centre_of<Format>(form)) + kRaising; }

  template <bool HasCentre>
  static auto many_for(const Form& form) {
    constexpr int kClass = class_of(Format::kLargest);
    return is_split<Format>(form)
               ? ManyTokens<kClass, Format::kHasBias, HasCentre, kMayBeSplit>::sum_tiles
               : ManyTokens<kClass, Format::kHasBias, HasCentre, Format::kIsSplit>::sum_tiles;
  }

  using SumFew = void (*)(const Tile&, const Task&, Vec*);

  // Null where it is faster to unpack first.
  static SumFew few_for(Index tokens) {
    if (tokens == 1) return sum_few<1>;
    if constexpr (!takes_magnitudes(Format::kLargest) || kLanes == 16) {
      return tokens <= kFewTokens ? sum_few<0> : nullptr;
    } else if constexpr (Format::kValues == kStep) {  // larger ones would outgrow the code's cache
      static constexpr SumFew kByCount[] = {sum_few<2>, sum_few<3>, sum_few<4>, sum_few<5>,
                                            sum_few<6>, sum_few<7>, sum_few<8>};
      if (tokens <= kFewTokens) return kByCount[tokens - 2];
    }
    return nullptr;
  }

  // For a few tokens the codes stay in registers, so that the arithmetic overlaps the reading. If
  // their number is given, so do their chains.
  template <int Tokens>
  [[gnu::noinline]] static void sum_few(const Tile& tile, const Task& task, Vec* sums) {
    const auto traits = [has_halves = is_split<Format>(tile.form),
                         has_centre = centre(tile.form) != 0]() __attribute__((always_inline)) {
      return Format::kIsPacked ? Traits{true, has_halves, has_centre}
                               : Traits{Format::kHasBias, Format::kIsSplit, kHasCentre};
    };
    Vec chains[1][Tokens ? Tokens : kFewTokens] = {};
    const Index tokens = Tokens ? Tokens : task.tokens;
    const Step* steps[Tokens ? Tokens : kFewTokens];
    for (Index t = 0; t < tokens; ++t) steps[t] = after_unit<Step>(task, t);
    std::fill_n(sums, tokens, Vec{});
    Index at = 0;
    auto add = [&](Codes codes) __attribute__((always_inline)) {
      FNX_UNROLLED
      for (int i = 0; i < 8; ++i) codes.quads[i] = for_dots<Format::kLargest>(codes.quads[i]);
      if constexpr (Tokens) {
        add_step<Format::kLargest>(&codes, steps, traits(), chains);
        for (const Step*& step : steps) ++step;
      } else {
#pragma GCC unroll 1  // or a large block's code outgrows its cache
        for (Index t = 0; t < tokens; ++t) {
          const Step* own[] = {steps[t] + at};
          add_step<Format::kLargest>(&codes, own, traits(),
                                     *reinterpret_cast<Vec(*)[1][1]>(*chains + t));
        }
        ++at;
      }
    };
    const auto end_run = [&]() __attribute__((always_inline)) {
      for (Index t = 0; t < tokens; ++t) sums[t] += std::exchange(chains[0][t], Vec{});
    };
    for_each_step<Format>(tile, 0, tile.form.inputs / kStep, add, end_run);
  }
};
