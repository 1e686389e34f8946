// Products in float32, for every format.

struct FloatProduct {
  static constexpr Index kMostTokens = 96;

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
    const Index columns = round_up(w.inputs, kLanes);
    const bool is_decoded = w.bits || columns != w.inputs;
    const Index for_few = is_decoded ? kRows : block.stop - block.first;
    const Index most = block.tokens <= kTokens ? for_few : kCachedRows;
    for (Index first = block.first; first < block.stop; first += most) {
      const Index count = std::min(most, block.stop - first), start = first * w.inputs;
      if (is_decoded) {
        static thread_local Scratch scratch;
        float* decoded = scratch.of<float>(most * columns);
        for (Index o = 0; o < count; ++o) {
          decode(w, first + o, decoded + o * columns);
          std::fill(decoded + o * columns + w.inputs, decoded + (o + 1) * columns, 0.f);
        }
        multiply_rows(w, block, first, count, decoded);
      } else if (w.type == Float::kBF16) {
        multiply_rows(w, block, first, count, reinterpret_cast<const Bf16*>(w.data) + start);
      } else {
        multiply_rows(w, block, first, count, reinterpret_cast<const float*>(w.data) + start);
      }
    }
  }

 private:
  static constexpr int kRows = kLanes == 16 ? 6 : 3, kTokens = 4;  // which fill the registers
  static constexpr Index kCachedRows = 36;  // which stay in the second cache while tokens pass

  // A tile's rows lie far apart, since memory is fastest when it is read in a few long streams.
  template <class Weight>
  static void multiply_rows(const Matrices& w, const Block& block, Index first, Index count,
                            const Weight* data) {
    const Index stride = input_bytes(w) / 4, columns = round_up(w.inputs, kLanes);
    const Index apart = (count + kRows - 1) / kRows;
    in_tiles<kTokens>(0, block.tokens, [&](Index token, auto size) {
      const float* x = reinterpret_cast<const float*>(block.inputs) + token * stride;
      for (Index i = 0; i < apart; ++i) {
        const auto row = [&](int o) { return std::min(i + o * apart, count - 1); };
        const Weight* rows[kRows];
        for (int o = 0; o < kRows; ++o) rows[o] = data + row(o) * columns;
        float sums[size][kRows];
        dot_products(rows, x, stride, columns, sums);
        for (int t = 0; t < size; ++t) {
          for (int o = 0; o < kRows; ++o) block.output(first + row(o), token + t) = sums[t][o];
        }
      }
    });
  }
};
