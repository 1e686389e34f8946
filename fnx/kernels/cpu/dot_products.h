// The interleaved sums of O rows with T tokens, over a multiple of 16 columns.

// AVX2 widens the even or the odd ones of 16 bfloat16s in one instruction, so there those are the
// two parts. The inputs must then be in that order too.
template <class Weight>
constexpr bool kIsByParity = kLanes == 8 && std::is_same_v<Weight, Bf16>;

template <int O, class Weight>
FNX_INLINE void load_parts(const Weight* const (&rows)[O], Index k, int part, Vec (&weights)[O]) {
  if constexpr (kIsByParity<Weight>) {
    // It is read anew each time, since no register is left to keep it in.
    static const volatile Words kUpper = Words{} + 0xffff0000;
    const Words upper = part ? Words(kUpper) : Words{};
    for (int o = 0; o < O; ++o) {
      const Words pairs = read<Words>(rows[o] + k);
      weights[o] = Vec(part ? pairs & upper : pairs << 16);
    }
  } else {
    for (int o = 0; o < O; ++o) weights[o] = load(rows[o] + k + part * kLanes);
  }
}

inline void sort_by_parity(float* x, Index count) {
  for (float* own = x; own < x + count; own += spec::kChains) {
    float sorted[spec::kChains];
    for (int k = 0; k < spec::kChains; ++k) sorted[k] = own[k % 8 * 2 + k / 8];
    std::memcpy(own, sorted, sizeof sorted);
  }
}

// Its chains lie in memory between stretches of columns.
template <int O, int T, class Weight>
class DotProducts {
  static constexpr int kFitting = (kLanes == 8 ? 12 : 24) / (O * T);  // in the registers
  static constexpr int kTogether = std::min(kFitting < 2 ? 1 : kFitting < 4 ? 2 : 4, kParts);

 public:
  static constexpr bool kTakesPasses = kTogether < kParts;

  // Adds the columns from `first` to `stop`. Meanwhile it asks for as many that lie `ahead` of
  // them.
  FNX_INLINE void add(const Weight* const (&rows)[O], const float* const (&x)[T], Index first,
                      Index stop, Index ahead) {
    first ? pass<true, 0>(rows, x, first, stop, ahead) : pass<false, 0>(rows, x, 0, stop, ahead);
  }

  FNX_INLINE void sum(float (&out)[T][O]) const {
    FNX_UNROLLED
    for (int i = 0; i < T * O; i += 4) {
      const auto chains = [&](int j) { return chains_[std::min(i + j, T * O - 1)]; };
      const Four sums = totals({chains(0), chains(1), chains(2), chains(3)}, kIsByParity<Weight>);
      std::memcpy(reinterpret_cast<float*>(out) + i, &sums, 4 * std::min(4, T * O - i));
    }
  }

 private:
  // Inlined, its sums get spilled.
  template <bool Continues, int Lowest>
  [[gnu::noinline]] void pass(const Weight* const (&rows)[O], const float* const (&x)[T],
                              Index first, Index stop, Index ahead) {
    Vec sums[kTogether][T * O] = {};
    FNX_UNROLLED
    for (int i = 0; i < Continues * kTogether * T * O; ++i)
      sums[i % kTogether][i / kTogether] = chains_[i / kTogether][Lowest + i % kTogether];
    Index asked = first + ahead + (stop - first) * Lowest / kParts;
    for (Index k = first; k < stop; k += spec::kChains, asked += kTogether * kLanes) {
      for (int o = 0; o < O; ++o) __builtin_prefetch(rows[o] + asked);
      FNX_UNROLLED
      for (int part = 0; part < kTogether; ++part) {
        Vec weights[O];
        load_parts(rows, k, Lowest + part, weights);
        for (int t = 0; t < T; ++t) {
          const Vec inputs = load(x[t] + k + (Lowest + part) * kLanes);
          for (int o = 0; o < O; ++o)
            sums[part][t * O + o] = fused(weights[o], inputs, sums[part][t * O + o]);
        }
      }
    }
    FNX_UNROLLED
    for (int i = 0; i < kTogether * T * O; ++i)
      chains_[i / kTogether][Lowest + i % kTogether] = sums[i % kTogether][i / kTogether];
    if constexpr (Lowest + kTogether < kParts)
      pass<Continues, Lowest + kTogether>(rows, x, first, stop, ahead);
  }

  Vec chains_[T * O][kParts];
};

// Of short rows, with tokens that lie `count` apart.
template <int O, int T>
FNX_INLINE void dot_products(const float* const (&rows)[O], const float* x, Index count,
                             float (&out)[T][O]) {
  const float* tokens[T];
  for (int t = 0; t < T; ++t) tokens[t] = x + t * count;
  DotProducts<O, T, float> products;
  products.add(rows, tokens, 0, count, 0);
  products.sum(out);
}
