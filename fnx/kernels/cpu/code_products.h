// Products with quantised matrices. Each output adds up its steps in order, so neither the number
// of tokens nor the number of lanes can change a bit.

constexpr Index kTokensPerTask = 96;   // whose inputs stay in the second cache
constexpr Index kFewTokens = 6;        // with which a product waits for the memory
constexpr Index kStreamedBytes = 512;  // that are asked for ahead of each of a few tokens' rows
constexpr int kTilesTogether = kLanes == 16 ? 2 : 4;  // whose outputs fill whole cache lines

// A token's prepared inputs begin with their unit, by which its sums are multiplied.
constexpr Index kUnitBytes = 64;

template <class Item>
const Item* after_unit(const Task& task, Index token) {
  return reinterpret_cast<const Item*>(task.inputs[token] + kUnitBytes);
}

using Sums = Vec[kTokensPerTask];
using SumTiles = std::function<void(const Tile*, Index count, Sums*)>;

// Calls sum_tiles for all of a task's rows, and writes out each token's sums times its unit. The
// memory is fastest when it is read in several long streams, so for a few tokens a tile's rows lie
// far apart.
[[gnu::noinline]] inline void for_each_tile(const Form& form, const Task& task,
                                            const SumTiles& sum_tiles) {
  static thread_local TileScratch for_tiles[kTilesTogether];
  TileScratch* const scratch = for_tiles;
  Sums sums[kTilesTogether];
  float units[kTokensPerTask];
  for (Index t = 0; t < task.tokens; ++t) units[t] = *task.input<float>(t);
  const auto output = [&](Index tile, Index t) { return sums[tile][t] * units[t]; };
  const Index streams = task.tokens <= kFewTokens ? (task.stop - task.first) / kLanes : 0;
  for (Index i = 0; i < streams; ++i) {
    const Tile tile =
        tile_at(form, task.part, task.first + i, streams, task.stop - 1, kStreamedBytes, *scratch);
    sum_tiles(&tile, 1, sums);
    for (Index t = 0; t < task.tokens; ++t) {
      float* const out = task.outputs(t) + tile.first;
      const Vec outputs = output(0, t);
      for (int lane = 0; lane < kLanes; ++lane) out[lane * streams] = outputs[lane];
    }
  }
  constexpr Index kRows = kTilesTogether * kLanes;
  std::vector<Tile> tiles;
  for (Index first = task.first + streams * kLanes; first < task.stop; first += kRows) {
    tiles.clear();
    for (Index row = first; row < std::min(first + kRows, task.stop); row += kLanes)
      tiles.push_back(tile_at(form, task.part, row, 1, task.stop - 1, kRows * form.row_bytes,
                              scratch[tiles.size()]));
    sum_tiles(tiles.data(), tiles.size(), sums);
    for (Index t = 0; t < task.tokens; ++t) {
      for (size_t i = 0; i < tiles.size(); ++i)
        store_some(task.outputs(t) + tiles[i].first, task.stop - tiles[i].first, output(i, t));
    }
  }
}

// By the bits, so that NaN is the largest of all.
inline float largest_magnitude(const float* x, Index count) {
  int32_t peak = 0;
  for (Index k = 0; k < count; ++k) peak = std::max(peak, read<int32_t>(x + k) & 0x7fffffff);
  return read<float>(&peak);
}

struct Rounding {
  int32_t most_multiple;  // with which a step's sum still fits 32 bits
  bool is_split;
  Order order;
};

// Rounds a token's inputs to 8 bits. Returns their unit, which is not finite if any input is not.
[[gnu::noinline]] inline float round_inputs(const float* x, Index count, Rounding rounding,
                                            Step* steps) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
  const int32_t most = rounding.most_multiple;
  const float peak = largest_magnitude(x, count), per_peak = peak > 1e-30f ? most / peak : 0;
  uint8_t columns[16];
  for (int place = 0; place < 16; ++place) columns[place] = column_at(rounding.order, place);
  for (Index k = 0; k < count; k += 32, ++steps) {
    int32_t sums[2];
    for (int half = 0; half < 2; ++half) {
      const float* own = x + k + 16 * half;
      const float ratio = largest_of_16(own) * per_peak;
      const int32_t multiple = ratio < most - 1 ? int32_t(ratio) + 1 : most;
      const float factor = 127 * per_peak / multiple;
      Ints rounded[16 / kLanes];
      for (int i = 0; i < 16 / kLanes; ++i)
        rounded[i] = Ints(load(own + i * kLanes) * factor + kRounder);
      const int32_t sum = store_bytes(rounded, columns, steps->quads + 4 * half);
      steps->multiples[half] = stored_multiple(multiple);
      sums[half] = sum * multiple;
#if FNX_VNNI
      steps->corrections[half] = -128 * sum;
#endif
    }
    steps->sums[0] = rounding.is_split ? sums[0] : sums[0] + sums[1];
    steps->sums[1] = sums[1];
  }
  return peak / (127.f * most);
}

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

// Under bfloat16: codes times inputs that are rounded to 8 bits, with integer instructions.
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

// Adds one step, decoded to floats, to each token's sum.
[[gnu::noinline]] inline void add_decoded(const Codes& codes, float centre, const Task& task,
                                          Index column, Vec* sums) {
  Vec values[32];
  FNX_UNROLLED
  for (int k = 0; k < 32; ++k) {
    const Vec level = number(codes.quads[k / 4], k % 4 * 8, 8) - centre;
    values[k] = level * codes.scales[k / 16] + codes.biases[k / 16];
  }
  in_tiles<4>(0, task.tokens, [&](Index token, auto some) {
    const float* x[some];
    for (int t = 0; t < some; ++t) x[t] = after_unit<float>(task, token + t) + column;
    Vec chains[some][2] = {};
#pragma GCC unroll 32
    for (int k = 0; k < 32; ++k) {
      for (int t = 0; t < some; ++t)
        chains[t][k % 2] = multiply_add(values[k], splat(x[t][k]), chains[t][k % 2]);
    }
    for (int t = 0; t < some; ++t) sums[token + t] += chains[t][0] + chains[t][1];
  });
}

// Under float32: the stored values times the inputs as they are.
struct DecodedProduct {
  static constexpr Index kMostTokens = kTokensPerTask;
  static Index rows_per_tile(Index) { return kTilesTogether * kLanes; }
  static Index input_bytes(const Form& form) { return kUnitBytes + 4 * form.inputs; }

  static void prepare(const Form& form, const float* x, char* prepared) {
    const Order order = any_format(form).order;
    float* out = reinterpret_cast<float*>(prepared + kUnitBytes);
    *reinterpret_cast<float*>(prepared) = 1;
    for (Index k = 0; k < form.inputs; ++k) out[k] = x[column_at(order, k)];
  }

  static void run(const Form& form, const Task& task) {
    const AnyFormat format = any_format(form);
    for_each_tile(form, task, [&](const Tile* tiles, Index count, Sums* sums) {
      for (Index i = 0; i < count; ++i) {
        std::fill_n(sums[i], task.tokens, Vec{});
        Index column = 0;
        for_each_whole_step(format, tiles[i], [&](const Codes& codes, float centre) {
          add_decoded(codes, centre, task, column, sums[i]);
          column += kStep;
        });
      }
    });
  }
};
