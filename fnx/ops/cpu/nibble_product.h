// Products of 4-bit integer codes with inputs rounded to 8 bits, 64 columns at a step.
//
// Every 16 inputs have a scale: a 15-bit multiple of one unit for the row. The multiple is applied
// by the instruction that widens the sums anyway, so the finer scales cost nothing.
#ifdef __AVX2__

struct NibbleProduct {
  static constexpr Index kMostTokens = 512;

  static bool suits(const Matrices& w) {
    return w.bits == 4 && w.has_integer_levels && w.rounds_inputs && !w.row_scales &&
           w.inputs % 64 == 0 && (w.group == 32 || w.group == 64);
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
    static thread_local Scratch scratch;
    const Index groups = w.inputs / w.group;
    // So many rows' codes and scales stay in cache while the tokens pass.
    const Index most = round_up((block.tokens > 4 ? 61440 : 10240) / w.inputs + 1, 4);
    const Index room = round_up(most * groups, 8) + 16;
    float *scales = scratch.of<float>(2 * room), *biases = scales + room;
    for (Index first = block.first; first < block.stop; first += most) {
      const Index count = std::min(most, block.stop - first), size = count * groups;
      for (float* end : {scales + size, biases + size}) std::fill_n(end, 16, 0.f);
      widen(w.type, w.scales, first * groups, size, scales);
      if (w.biases) widen(w.type, w.biases, first * groups, size, biases);
      for (Index g = 0; g < size; g += 8) {
        const __m256 own = w.biases ? _mm256_loadu_ps(biases + g) : __m256{};
        _mm256_storeu_ps(biases + g, own + w.levels[0] * _mm256_loadu_ps(scales + g));
      }
      for (const void* array : {w.scales, w.biases}) {
        const Index bytes = w.type == Float::kF32 ? 4 : 2;
        const char* next = static_cast<const char*>(array) + (first + 2 * most) * groups * bytes;
        for (Index at = 0; array && at < size * bytes; at += 64)
          __builtin_prefetch(next + at, 0, 2);
      }
      in_tiles<4>(0, block.tokens, [&](Index token, auto tokens) {
        in_tiles<tokens == 1 ? 4 : 2>(0, count, [&](Index o, auto rows) {
          const auto run = w.group == 32 ? tile<rows, tokens, 32> : tile<rows, tokens, 64>;
          run(w, block, first + o, token, scales + o * groups, biases + o * groups);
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

  template <int O, int T, int Group>
  static void tile(const Matrices& w, const Block& block, Index row, Index token,
                   const float* scales, const float* biases) {
    const Index steps = w.inputs / 64, groups = w.inputs / Group, x_stride = input_bytes(w);
    const Step* x[T];
    for (int t = 0; t < T; ++t)
      x[t] = reinterpret_cast<const Step*>(block.inputs + (token + t) * x_stride);
    const auto tail = [&](int t) { return reinterpret_cast<const float*>(x[t] + steps); };
    __m256 sums[O][T] = {};
    for (Index g = 0; g < groups; g += 8) {  // what it reads past a row's biases meets zeros
#pragma GCC unroll 8
      for (int i = 0; i < O * T; ++i) {
        sums[i / T][i % T] = _mm256_fmadd_ps(read<__m256>(biases + i / T * groups + g),
                                             read<__m256>(tail(i % T) + g), sums[i / T][i % T]);
      }
    }
    const __m256i nibble = _mm256_set1_epi8(15), halves = _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1);
    const uint8_t* codes = w.data + row * steps * 32;
    for (Index s = 0; s < steps; ++s) {
      for (int o = 0; o < O; ++o) {
        if (o % 2 == 0) __builtin_prefetch(codes + (s * O + o) * 32 + O * steps * 32 + 2048);
        const __m256i both = read<__m256i>(codes + (o * steps + s) * 32);
        const __m256i even = both & nibble, odd = _mm256_srli_epi16(both, 4) & nibble;
        const float* own = scales + o * groups + s * (64 / Group);
        const __m256 scale =
            Group == 64 ? _mm256_set1_ps(*own)
                        : _mm256_permutevar_ps(__m256(_mm256_set1_pd(read<double>(own))), halves);
        for (int t = 0; t < T; ++t) {
          const Step& step = x[t][s];
          const __m256i shorts =
              _mm256_add_epi16(_mm256_maddubs_epi16(even, read<__m256i>(step.even)),
                               _mm256_maddubs_epi16(odd, read<__m256i>(step.odd)));
          const __m256i eights = _mm256_madd_epi16(shorts, read<__m256i>(step.multiples));
          sums[o][t] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(eights), scale, sums[o][t]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < O * T; ++i) {
      block.output(row + i / T, token + i % T) =
          total(sums[i / T][i % T]) * tail(i % T)[round_up(groups, 8)];
    }
  }
};

#endif
