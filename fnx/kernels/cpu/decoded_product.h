// Under float32: the float product of the stored values. A lane is a row, so each of a sum's 16
// chains has a vector of its own.

struct DecodedProduct {
  static constexpr Index kMostTokens = kTokensPerTask;
  static Index rows_per_tile(Index) { return kTilesTogether * kLanes; }
  static Index input_bytes(const Form& form) { return kUnitBytes + 4 * form.inputs; }

  static void prepare(const Form& form, const float* x, char* prepared) {
    *reinterpret_cast<float*>(prepared) = 1;
    std::copy_n(x, form.inputs, reinterpret_cast<float*>(prepared + kUnitBytes));
  }

  static void run(const Form& form, const Task& task) {
    const AnyFormat format = any_format(form);
    Task unscaled = task;  // or its tiles would multiply the two scales first
    unscaled.part.row_scales = nullptr;
    unscaled.part.row_scale = 1;
    for_each_tile(form, unscaled, [&](const Tile* tiles, Index count, Sums* sums) {
      for (Index i = 0; i < count; ++i) sum_tile(format, task, tiles[i], sums[i]);
    });
  }

 private:
  static constexpr Index kColumns = kStepsTogether * kStep;  // that are floats at a time
  using Chains = Vec[spec::kChains];

  static void sum_tile(const AnyFormat& format, const Task& task, const Tile& tile, Vec* sums) {
    static thread_local Scratch scratch;
    Chains* const chains = scratch.of<Chains>(task.tokens);
    std::fill_n(*chains, task.tokens * spec::kChains, Vec{});
    Vec row_scales = {}, values[kColumns];
    for (int lane = 0; lane < kLanes; ++lane) row_scales[lane] = task.part.scale_of(tile.row(lane));
    int columns[kStep];
    for (int place = 0; place < kStep; ++place) columns[place] = column_at(format.order, place);
    Index first = 0, count = 0;
    for_each_whole_step(format, tile, [&](const Codes& codes, float centre) {
      FNX_UNROLLED
      for (int k = 0; k < kStep; ++k) {
        const Vec level = number(codes.quads[k / 4], k % 4 * 8, 8) - centre;
        values[count + columns[k]] =
            spec::dequantised(level, codes.scales[k / 16], row_scales, codes.biases[k / 16]);
      }
      count += kStep;
      if (count < kColumns && first + count < tile.form.inputs) return;
      add_columns(values, first, count, task, chains);
      first += std::exchange(count, 0);
    });
    for (Index t = 0; t < task.tokens; ++t) sums[t] = spec::folded<spec::kChains>(chains[t]);
  }

  [[gnu::noinline]] static void add_columns(const Vec* values, Index first, Index count,
                                            const Task& task, Chains* chains) {
    in_tiles<6>(0, task.tokens, [&](Index token, auto some) {
      constexpr int kTokens = decltype(some)::value;
      constexpr int kTogether = kTokens > 3 && kLanes == 8 ? 2 : 4;  // chains of each token
      constexpr int kHeld = kTokens * kTogether;
      const float* x[some];
      for (int t = 0; t < some; ++t) x[t] = after_unit<float>(task, token + t) + first;
      for (int lowest = 0; lowest < spec::kChains; lowest += kTogether) {
        Vec held[kHeld];
        const auto chain = [&](int i) { return &chains[token + i % some][lowest + i / some]; };
        FNX_UNROLLED
        for (int i = 0; i < kHeld; ++i) held[i] = *chain(i);
        for (Index k = lowest; k < count; k += spec::kChains) {
          FNX_UNROLLED
          for (int i = 0; i < kHeld; ++i)
            held[i] = fused(values[k + i / some], splat(x[i % some][k + i / some]), held[i]);
        }
        FNX_UNROLLED
        for (int i = 0; i < kHeld; ++i) *chain(i) = held[i];
      }
    });
  }
};
