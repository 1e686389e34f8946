// Part of a row of any format, as floats.

#ifdef __AVX2__
// Eight codes at a time, which fill `bits` bytes. It returns how many columns it has done.
inline Index decode_vectors(const Matrices& w, Index row, Index first, Index count, float* out) {
  const Index bits = w.bits, row_bytes = w.inputs * bits / 8;
  const bool is_last = row + 1 == w.count * w.outputs;
  if (w.group % 8 || w.group > 512 || first % w.group || (is_last && bits < 8)) return 0;
  if (row_bytes < 8) return 0;  // a load of 8 bytes may reach into the next row, but no further
  const Index groups = count / w.group, at = (row * w.inputs + first) / w.group;
  float scales[512 / 8], biases[512 / 8] = {};
  widen(w.type, w.scales, at, groups, scales);
  if (w.biases) widen(w.type, w.biases, at, groups, biases);

  using Ints = int32_t __attribute__((vector_size(32)));
  const Ints starts = Ints{0, 1, 2, 3, 4, 5, 6, 7} * int32_t(bits), shifts = starts & 7;
  const Ints two_bytes = (starts >> 3) * 0x0101 + int32_t(0x80800100);
  const uint8_t* bytes = w.data + row * row_bytes + first * bits / 8;
  const auto run = [&](const auto& level) {
    for (Index g = 0; g < groups; ++g) {
      const __m256 scale = _mm256_set1_ps(scales[g]), bias = _mm256_set1_ps(biases[g]);
      for (Index i = 0; i < w.group; i += 8, bytes += bits, out += 8) {
        const __m256i word = _mm256_set1_epi64x(read<int64_t>(bytes));
        const Ints codes = Ints(_mm256_shuffle_epi8(word, __m256i(two_bytes))) >> shifts;
        _mm256_storeu_ps(out, level(codes & ((1 << bits) - 1), scale) + bias);
      }
    }
  };
  const float row_scale = w.row_scales ? w.row_scales[row] : 1, lowest = w.levels[0];
  if (w.has_integer_levels && !w.row_scales) {
    run([&](Ints codes, __m256 scale) {
      return (_mm256_cvtepi32_ps(__m256i(codes)) + lowest) * scale;
    });
  } else if (bits == 4) {
    const __m256 low = _mm256_loadu_ps(w.levels), high = _mm256_loadu_ps(w.levels + 8);
    run([&](Ints codes, __m256 scale) {
      const __m256 from_low = _mm256_permutevar8x32_ps(low, __m256i(codes));
      const __m256 from_high = _mm256_permutevar8x32_ps(high, __m256i(codes));
      return _mm256_blendv_ps(from_low, from_high, __m256(codes << 28)) * scale * row_scale;
    });
  } else {
    run([&](Ints codes, __m256 scale) {
      return _mm256_i32gather_ps(w.levels, __m256i(codes), 4) * scale * row_scale;
    });
  }
  return groups * w.group;
}
#else
inline Index decode_vectors(const Matrices&, Index, Index, Index, float*) { return 0; }
#endif

// `count` is at most 512. Both ways of decoding round alike.
inline void decode(const Matrices& w, Index row, Index first, Index count, float* out) {
  if (!w.bits) return widen(w.type, w.data, row * w.inputs + first, count, out);
  const uint8_t* bytes = w.data + row * (w.inputs * w.bits / 8);
  const float row_scale = w.row_scales ? w.row_scales[row] : 1;
  for (Index k = first + decode_vectors(w, row, first, count, out); k < first + count;) {
    const Index at = (row * w.inputs + k) / w.group;
    const float scale = widen(w.type, w.scales, at),
                bias = w.biases ? widen(w.type, w.biases, at) : 0;
    for (const Index stop = std::min(round_up(k + 1, w.group), first + count); k < stop; ++k) {
      const Index byte = k * w.bits / 8, shift = k * w.bits % 8;
      const unsigned pair = bytes[byte] | (shift + w.bits > 8 ? bytes[byte + 1] << 8 : 0);
      out[k - first] = w.levels[pair >> shift & ((1 << w.bits) - 1)] * scale * row_scale + bias;
    }
  }
}
