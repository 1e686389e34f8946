// Products in float32, for every format.

struct FloatProduct {
  static constexpr int kRows = 6,
                       kTokens = kLanes == 16 ? 4 : 2;  // a tile that fills the registers
  static constexpr Index kMostTokens = 96, kColumns = 512, kStreamedTokens = 8;

  // Padded, so that rows of a power of two in length do not all fall in the same cache sets.
  static Index input_bytes(const Matrices& w) { return 4 * (round_up(w.inputs, 16) + 16); }

  static void prepare(const Matrices& w, const float* x, char* prepared) {
    float* out = reinterpret_cast<float*>(prepared);
    for (Index k = 0; k < w.inputs; ++k) {
      const uint32_t bits = read<uint32_t>(x + k);
      const uint32_t nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
      out[k] = read<float>(w.rounds_inputs && x[k] == x[k] ? &nearest : &bits);
    }
    std::fill(out + w.inputs, out + round_up(w.inputs, kLanes), 0.f);
  }

  static void run(const Matrices& w, const Block& block) {
    if (w.bits || w.inputs % kLanes || block.tokens > kStreamedTokens) {
      through_panels(w, block);
    } else if (w.type == Float::kBF16) {
      in_place(w, block, reinterpret_cast<const Bf16*>(w.data));
    } else {
      in_place(w, block, reinterpret_cast<const float*>(w.data));
    }
  }

 private:
  template <int O, int T>
  static void finish(const Vec (&sums)[O][T], const Block& block, Index row, Index token) {
    for (int o = 0; o < O && row + o < block.stop; ++o) {
      for (int t = 0; t < T; ++t) block.output(row + o, token + t) = total(sums[o][t]);
    }
  }

  // A few tokens wait for memory, so the weights go straight into registers.
  template <class Weight>
  static void in_place(const Matrices& w, const Block& block, const Weight* data) {
    constexpr int O = 3;
    const float* x = reinterpret_cast<const float*>(block.inputs);
    const Index stride = input_bytes(w) / 4;
    for (Index row = block.first; row < block.stop; row += O) {
      const Weight* rows[O];
      for (int o = 0; o < O; ++o) rows[o] = data + std::min(row + o, block.stop - 1) * w.inputs;
      in_tiles<4>(0, block.tokens, [&](Index token, auto size) {
        Vec sums[O][size] = {};
        accumulate(sums, rows, x + token * stride, stride, w.inputs, O * w.inputs);
        finish(sums, block, row, token);
      });
    }
  }

  // Many tokens share the cost of decoding a panel of weights that stays in the first cache.
  static void through_panels(const Matrices& w, const Block& block) {
    constexpr Index kTiles = kMostTokens / kTokens;
    alignas(64) float panel[kRows][kColumns];
    Vec saved[kTiles][kRows * kTokens];
    const float *x = reinterpret_cast<const float*>(block.inputs), *rows[kRows];
    for (int o = 0; o < kRows; ++o) rows[o] = panel[o];
    const Index stride = input_bytes(w) / 4, bits = w.bits                  ? w.bits
                                                    : w.type == Float::kF32 ? 32
                                                                            : 16;
    for (Index row = block.first; row < block.stop; row += kRows) {
      for (Index k = 0; k < w.inputs; k += kColumns) {
        const Index count = std::min(kColumns, w.inputs - k), padded = round_up(count, kLanes);
        for (int o = 0; o < kRows; ++o) {
          decode(w, std::min(row + o, block.stop - 1), k, count, panel[o]);
          std::fill(panel[o] + count, panel[o] + padded, 0.f);
          const uint8_t* next = w.data + ((row + kRows + o) * w.inputs + k) * bits / 8;
          for (Index at = 0; at < count * bits / 8; at += 64) __builtin_prefetch(next + at, 0, 2);
        }
        in_tiles<kTokens>(0, block.tokens, [&](Index token, auto size) {
          Vec sums[kRows][size], *kept = saved[token / kTokens];
          for (int i = 0; i < kRows * size; ++i) sums[i / size][i % size] = k ? kept[i] : Vec{};
          accumulate(sums, rows, x + token * stride + k, stride, padded);
          for (int i = 0; i < kRows * size; ++i) kept[i] = sums[i / size][i % size];
        });
      }
      in_tiles<kTokens>(0, block.tokens, [&](Index token, auto size) {
        finish(*reinterpret_cast<Vec(*)[kRows][size]>(saved[token / kTokens]), block, row, token);
      });
    }
  }
};
