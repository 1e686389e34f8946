// Rounding a token's inputs to 8 bits, for the integer products.

// Of the magnitudes, by the bits.
FNX_INLINE float largest_of_16(const float* x) {
  using Four = int32_t __attribute__((vector_size(16)));
  const auto larger = [](Four a, Four b) { return a > b ? a : b; };
  const auto four = [&](int i) { return read<Four>(x + 4 * i) & 0x7fffffff; };
  Four peak = larger(larger(four(0), four(1)), larger(four(2), four(3)));
  peak = larger(peak, Four{peak[2], peak[3], peak[0], peak[1]});
  peak = larger(peak, Four{peak[1], peak[0], peak[3], peak[2]});
  return read<float>(&peak);
}

// Stores the lowest bytes of 16 lanes in the order of `columns`, and returns their signed sum.
FNX_INLINE int32_t store_bytes(const Ints* lanes, const uint8_t* columns, int32_t* quads) {
#if FNX_AVX2
  const auto four = [&](int i) {
    return _mm_and_si128(read<__m128i>((const char*)lanes + 16 * i), _mm_set1_epi32(255));
  };
  __m128i bytes =
      _mm_packus_epi16(_mm_packus_epi32(four(0), four(1)), _mm_packus_epi32(four(2), four(3)));
  bytes = _mm_shuffle_epi8(bytes, read<__m128i>(columns));
  std::memcpy(quads, &bytes, 16);
  const __m128i raised =
      _mm_sad_epu8(_mm_xor_si128(bytes, _mm_set1_epi8(-128)), _mm_setzero_si128());
  return _mm_cvtsi128_si32(raised) + _mm_extract_epi32(raised, 2) - 16 * 128;
#else
  int8_t bytes[16];
  int32_t sum = 0;
  for (int k = 0; k < 16; ++k)
    sum += bytes[k] = int8_t(lanes[columns[k] / kLanes][columns[k] % kLanes]);
  std::memcpy(quads, bytes, 16);
  return sum;
#endif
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
