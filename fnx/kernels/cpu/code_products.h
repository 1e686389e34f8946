// Products with quantised matrices. A step of a tile is unpacked once, and stays in registers while
// the tokens pass. Each output adds up its steps in order, so neither the number of tokens nor the
// number of lanes can change a bit.

constexpr Index kTokensPerTask = 96;  // whose inputs stay in the second cache

constexpr Index kFewTokens = 6;  // with which a product waits for the memory

constexpr int kTilesTogether = 4;  // whose outputs fill whole cache lines

// Calls sum_tile(tile, sums) for all of a task's rows, and writes out each token's sums times its
// unit. The memory is fastest when it is read in several long streams, so for a few tokens a tile's
// rows lie far apart.
[[gnu::noinline]] inline void for_each_tile(
    const Form& form, const Task& task, const float* units,
    const std::function<void(const Tile&, Vec*)>& sum_tile) {
  const Index count = (task.stop - task.first + kLanes - 1) / kLanes;
  Vec sums[kTilesTogether][kTokensPerTask];
  const auto tile_at = [&](Index first, Index apart) {
    return Tile{form, task.part, first, apart, task.stop - 1};
  };
  if (task.tokens <= kFewTokens) {
    for (Index i = 0; i < count; ++i) {
      const Tile tile = tile_at(task.first + i, count);
      sum_tile(tile, sums[0]);
      for (Index t = 0; t < task.tokens; ++t) {
        float* const out = task.outputs(t);
        const Vec outputs = units ? sums[0][t] * units[t] : sums[0][t];
        for (int lane = 0; lane < kLanes; ++lane) out[tile.row(lane)] = outputs[lane];
      }
    }
    return;
  }
  for (Index start = 0; start < count; start += kTilesTogether) {
    const Index tiles = std::min<Index>(kTilesTogether, count - start);
    const auto row = [&](Index i) { return task.first + (start + i) * kLanes; };
    for (Index i = 0; i < tiles; ++i) sum_tile(tile_at(row(i), 1), sums[i]);
    for (Index t = 0; t < task.tokens; ++t) {
      for (Index i = 0; i < tiles; ++i)
        store_some(task.outputs(t) + row(i), task.stop - row(i),
                   units ? sums[i][t] * units[t] : sums[i][t]);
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
                                            Step* steps, Index stride) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
  const int32_t most = rounding.most_multiple;
  const float peak = largest_magnitude(x, count), per_peak = peak > 1e-30f ? most / peak : 0;
  uint8_t columns[16];
  for (int place = 0; place < 16; ++place) columns[place] = column_at(rounding.order, place);
  for (Index k = 0; k < count; k += 32, steps += stride) {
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

// Under bfloat16: codes times inputs that are rounded to 8 bits, with integer instructions.
// A task's inputs are its steps [step, token], and then each token's unit.
template <class Format>
struct IntegerProduct {
  static constexpr Index kMostTokens = kTokensPerTask;
  static Index rows_per_tile(Index) { return kTilesTogether * kLanes; }
  static Index input_bytes(const Form& form) { return form.inputs / 32 * sizeof(Step) + 16; }

  static void prepare(const Form& form, const float* x, char* inputs, Index token, Index tokens) {
    Step* steps = reinterpret_cast<Step*>(inputs);
    const Rounding rounding = {std::min(32767, INT32_MAX / (32 * 127 * Format::kLargest)),
                               is_split<Format>(form), Format::kOrder};
    reinterpret_cast<float*>(steps + form.inputs / 32 * tokens)[token] =
        round_inputs(x, form.inputs, rounding, steps + token, tokens);
  }

  static void run(const Form& form, const Task& task) {
    const Step* steps = reinterpret_cast<const Step*>(task.inputs);
    const float* units = reinterpret_cast<const float*>(steps + form.inputs / 32 * task.tokens);
    for_each_tile(form, task, units, [&](const Tile& tile, Vec* sums) {
      (task.tokens == 1 ? sum_tile<true> : sum_tile<false>)(tile, steps, task.tokens, sums);
    });
  }

 private:
  // One token's sum stays in a register, which decoding needs to keep up with the memory.
  template <bool IsAlone>
  struct Summer {
    const Step* steps;
    const Index tokens;
    Vec* const sums;
    const float centre;
    const bool is_split;
    Lookahead<Format> lookahead;
    Vec only_sum = {};

    FNX_INLINE void operator()(const Codes& codes) {
      lookahead.step();
      Vec offsets[2];
      for (int half = 0; half < 2; ++half) {
        offsets[half] = centre ? codes.scales[half] * -centre : Vec{};
        if (Format::kHasBias)
          offsets[half] = centre ? codes.biases[half] + offsets[half] : codes.biases[half];
      }
      if (IsAlone) return add<1>(codes, offsets, &only_sum);
      constexpr int kTogether = Format::kLargest == kSigned ? 4 : 1;
      Index t = 0;
      for (; t + kTogether <= tokens; t += kTogether) add<kTogether>(codes, offsets, sums + t);
      if constexpr (kTogether > 1) {  // two or three are left by a round's few drafts
        if (tokens - t == 3) return add<3>(codes, offsets, sums + t);
        if (tokens - t == 2) return add<2>(codes, offsets, sums + t);
        if (t < tokens) add<1>(codes, offsets, sums + t);
      }
    }

    template <int Tokens>
    FNX_INLINE void add(const Codes& codes, const Vec* offsets, Vec* own) {
      Ints dots[Tokens] = {};
      const auto add_group = [&](int half) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int t = 0; t < Tokens; ++t) {
          Vec sum = own[t];
          if (Format::kHasBias || Format::kCentre)
            sum = fused_multiply_add(offsets[half], splat(steps[t].sums[half]), sum);
          own[t] = fused_multiply_add(to_floats(std::exchange(dots[t], Ints{})), codes.scales[half],
                                      sum);
        }
      };
      add_dots<Format::kLargest, Tokens>(codes.quads, steps, 0, dots);
      if (is_split) add_group(0);
      add_dots<Format::kLargest, Tokens>(codes.quads + 4, steps, 1, dots);
      is_split ? add_group(1) : add_group(0);
      steps += Tokens;
    }
  };

  template <bool IsAlone>
  [[gnu::noinline]] static void sum_tile(const Tile& tile, const Step* steps, Index tokens,
                                         Vec* sums) {
    if (!IsAlone) std::fill_n(sums, tokens, Vec{});
    Summer<IsAlone> summer = {steps,
                              tokens,
                              sums,
                              centre_of<Format>(tile.form),
                              is_split<Format>(tile.form),
                              Lookahead<Format>(tile)};
    for_each_step<Format, IsAlone>(tile, summer);
    if (IsAlone) sums[0] = summer.only_sum;
  }
};

// Adds one step, decoded to floats, to each token's sum. Inputs are [token, 32].
[[gnu::noinline]] inline void add_decoded(const Codes& codes, const AnyFormat& format,
                                          const float* x, Index tokens, Vec* sums) {
  const auto [_, centre, is_split, is_signed, order] = format;
  Vec values[32];
#pragma GCC unroll 32
  for (int k = 0; k < 32; ++k) {
    const Vec level = is_signed ? signed_byte(codes.quads[k / 4], k % 4)
                                : number(codes.quads[k / 4], k % 4 * 8, 8);
    const int half = is_split && k >= 16;
    values[k] = (level - centre) * codes.scales[half] + codes.biases[half];
  }
  in_tiles<4>(0, tokens, [&](Index token, auto some) {
    Vec chains[some][2] = {};
#pragma GCC unroll 32
    for (int k = 0; k < 32; ++k) {
      for (int t = 0; t < some; ++t)
        chains[t][k % 2] =
            multiply_add(values[k], splat(x[(token + t) * 32 + k]), chains[t][k % 2]);
    }
    for (int t = 0; t < some; ++t) sums[token + t] += chains[t][0] + chains[t][1];
  });
}

// Under float32: the stored values times the inputs as they are, which are [step, token, 32].
struct DecodedProduct {
  static constexpr Index kMostTokens = kTokensPerTask;
  static Index rows_per_tile(Index) { return kTilesTogether * kLanes; }
  static Index input_bytes(const Form& form) { return 4 * form.inputs; }

  static void prepare(const Form& form, const float* x, char* inputs, Index token, Index tokens) {
    const Order order = any_format(form).order;
    float* out = reinterpret_cast<float*>(inputs) + 32 * token;
    for (Index start = 0; start < form.inputs; start += 32, out += 32 * tokens) {
      for (int k = 0; k < 32; ++k) out[k] = x[start + column_at(order, k)];
    }
  }

  static void run(const Form& form, const Task& task) {
    const AnyFormat format = any_format(form);
    for_each_tile(form, task, nullptr, [&](const Tile& tile, Vec* sums) {
      std::fill_n(sums, task.tokens, Vec{});
      const float* x = reinterpret_cast<const float*>(task.inputs);
      format.for_each_step(tile, [&](const Codes& codes) {
        add_decoded(codes, format, x, task.tokens, sums);
        x += 32 * task.tokens;
      });
    });
  }
};
