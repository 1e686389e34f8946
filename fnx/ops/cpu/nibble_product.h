// Products of 4-bit integer codes with inputs rounded to 8 bits, 64 columns at a step.
//
// Every 16 inputs have a scale: a 15-bit multiple of one unit for the row. The multiple is applied
// by the instruction that widens the sums anyway, so the finer scales cost nothing.
#ifdef __AVX2__

struct NibbleProduct {
  static constexpr Index kMostTokens = 512;

  static bool suits(const Matrices& w) {
    const bool is_power_of_two = !(w.group & (w.group - 1));
    return w.bits == 4 && w.has_integer_levels && w.rounds_inputs && !w.row_scales &&
           w.inputs % 64 == 0 && w.group >= 32 && is_power_of_two;
  }

  // A row of inputs is its steps, then the sum of each group for the biases, then its unit.
  static Index input_bytes(const Matrices& w) {
    return round_up(w.inputs / 64 * sizeof(Step) + 4 * (padded_groups(w) + 1), 64);
  }

  static void prepare(const Matrices& w, const float* x, char* prepared) {
    Step* steps = reinterpret_cast<Step*>(prepared);
    float* sums = reinterpret_cast<float*>(steps + w.inputs / 64);
    std::fill(sums, sums + padded_groups(w), 0.f);
    const float peak = largest(x, w.inputs), per_peak = peak > 1e-30f ? 32767 / peak : 0;
    sums[padded_groups(w)] = peak / (127 * 32767.f);  // not finite if any input is not
    for (Index k = 0; k < w.inputs; k += 16) {
      const float ratio = largest(x + k, 16) * per_peak;
      const int multiple = ratio < 32766 ? int(ratio) + 1 : 32767;
      const __m256 factor = _mm256_set1_ps(127 * per_peak / multiple);
      const __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(x + k) * factor);
      const __m256i high = _mm256_cvtps_epi32(_mm256_loadu_ps(x + k + 8) * factor);
      const __m256i words = _mm256_packs_epi32(low, high);
      const __m128i mixed =
          _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
      const __m128i bytes = _mm_shuffle_epi8(
          mixed, _mm_setr_epi8(0, 2, 8, 10, 4, 6, 12, 14, 1, 3, 9, 11, 5, 7, 13, 15));
      Step& step = steps[k / 64];
      step.even[k / 16 % 4] = bytes[0], step.odd[k / 16 % 4] = bytes[1];
      step.multiples[k / 16 % 4] = multiple * 0x0001000100010001;
      sums[k >> __builtin_ctzll(w.group)] +=
          multiple * total(_mm256_cvtepi32_ps(_mm256_add_epi32(low, high)));
    }
  }

  static void run(const Matrices& w, const Block& block) {
    constexpr Index kRows = 24;  // whose codes and scales stay in cache while the tokens pass
    static thread_local Scratch scratch;
    const Index groups = w.inputs / w.group, stride = 2 * padded_groups(w);
    float* factors = scratch.of<float>(kRows * stride);
    // One token waits for memory, so each tile's scales are widened just before its turn.
    const Index most = block.tokens == 1 ? 2 : kRows;
    for (Index first = block.first; first < block.stop; first += most) {
      const Index count = std::min(most, block.stop - first);
      for (Index o = 0; o < count; ++o) {
        float *scales = factors + o * stride, *biases = scales + stride / 2;
        _mm256_storeu_ps(biases - 8, __m256{}), _mm256_storeu_ps(scales + stride - 8, __m256{});
        widen(w.type, w.scales, (first + o) * groups, groups, scales);
        if (w.biases) widen(w.type, w.biases, (first + o) * groups, groups, biases);
        for (Index g = 0; g < stride / 2; g += 8) {
          const __m256 own = w.biases ? _mm256_loadu_ps(biases + g) : __m256{};
          _mm256_storeu_ps(biases + g, own + w.levels[0] * _mm256_loadu_ps(scales + g));
        }
      }
      in_tiles<4>(0, block.tokens, [&](Index token, auto tokens) {
        in_tiles<2>(0, count, [&](Index o, auto rows) {
          tile<rows, tokens>(w, block, first + o, token, factors + o * stride);
        });
      });
    }
  }

 private:
  struct Step {
    int64_t even[4], odd[4], multiples[4];  // 32 inputs of each parity, and 16 short integers
  };

  static Index padded_groups(const Matrices& w) {
    return round_up(w.inputs >> __builtin_ctzll(w.group), 8);
  }

  // By the bits, so that NaN is the largest of all.
  static float largest(const float* x, Index count) {
    int32_t peak = 0;
    for (Index k = 0; k < count; ++k) peak = std::max(peak, read<int32_t>(x + k) & 0x7fffffff);
    return read<float>(&peak);
  }

  template <int O, int T>
  static void tile(const Matrices& w, const Block& block, Index row, Index token,
                   const float* factors) {
    const Index steps = w.inputs / 64, groups = padded_groups(w), x_stride = input_bytes(w);
    const char* x = block.inputs + token * x_stride;
    const auto tail = [&](int t) {
      return reinterpret_cast<const float*>(x + t * x_stride + steps * sizeof(Step));
    };
    __m256 sums[O][T] = {};
    for (Index g = 0; g < groups; g += 8) {
      for (int i = 0; i < O * T; ++i) {
        const __m256 biases = _mm256_loadu_ps(factors + (2 * (i / T) + 1) * groups + g);
        sums[i / T][i % T] =
            _mm256_fmadd_ps(biases, _mm256_loadu_ps(tail(i % T) + g), sums[i / T][i % T]);
      }
    }
    const int shift = __builtin_ctzll(w.group) - 5, second = !shift;
    const __m256i which = _mm256_setr_epi32(0, 0, 0, 0, second, second, second, second);
    const __m256i nibble = _mm256_set1_epi8(15);
    const uint8_t* codes = w.data + row * steps * 32;
    for (Index s = 0; s < steps; ++s) {
      for (int o = 0; o < O; ++o) {
        const uint8_t* at = codes + (o * steps + s) * 32;
        __builtin_prefetch(at + 4096, 0, 2);
        const __m256i both = read<__m256i>(at);
        const __m256i even = both & nibble, odd = _mm256_srli_epi16(both, 4) & nibble;
        const __m256d pair =
            _mm256_set1_pd(read<double>(factors + 2 * o * groups + (2 * s >> shift)));
        const __m256 scale = _mm256_permutevar_ps(__m256(pair), which);
        for (int t = 0; t < T; ++t) {
          const __m256i* step = reinterpret_cast<const __m256i*>(x + t * x_stride) + 3 * s;
          const __m256i shorts = _mm256_add_epi16(_mm256_maddubs_epi16(even, step[0]),
                                                  _mm256_maddubs_epi16(odd, step[1]));
          const __m256 eights = _mm256_cvtepi32_ps(_mm256_madd_epi16(shorts, step[2]));
          sums[o][t] = _mm256_fmadd_ps(eights, scale, sums[o][t]);
        }
      }
    }
    for (int i = 0; i < O * T; ++i) {
      block.output(row + i / T, token + i % T) = total(sums[i / T][i % T]) * tail(i % T)[groups];
    }
  }
};

#endif
