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

// What the prepared inputs must know of a format. `centre` is the code of level 0, as `for_dots`
// gives it.
struct Layout {
  int32_t centre;
  bool is_split;
  Order order;
};

// `spec::round_inputs`.
[[gnu::noinline]] inline float round_inputs(const float* x, Index count, Layout layout,
                                            Step* steps) {
  const spec::Rounding rounding(largest_magnitude(x, count));
  uint8_t columns[16];
  for (int place = 0; place < 16; ++place) columns[place] = column_at(layout.order, place);
  for (Index k = 0; k < count; k += 32, ++steps) {
    int32_t sums[2];
    for (int half = 0; half < 2; ++half) {
      const float* own = x + k + 16 * half;
      const int32_t multiple = rounding.multiple(largest_of_16(own));
      Ints rounded[16 / kLanes];
      for (int i = 0; i < 16 / kLanes; ++i)
        rounded[i] = rounding.bytes(load(own + i * kLanes), multiple);
      const int32_t sum = store_bytes(rounded, columns, steps->quads + 4 * half);
      steps->multiples[half] = stored_multiple(multiple);
      steps->corrections[half] = -layout.centre * sum;
      sums[half] = sum * multiple;
    }
    if (!layout.is_split) sums[0] += sums[1];
    for (int half = 0; half < 2; ++half) {
      steps->sums[half] = sums[half];
#if !FNX_VNNI
      steps->corrections[half] = -layout.centre * sums[half];
#endif
    }
  }
  return rounding.unit;
}
