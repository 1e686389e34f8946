// Under float32: the stored values times the inputs as they are.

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
