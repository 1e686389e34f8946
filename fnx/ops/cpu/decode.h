// A row of any format, as floats.

#ifdef __AVX2__
// Eight codes at a time, which fill `bits` bytes. It returns whether it could.
inline bool decode_vectors(const Matrices& w, Index row, float* out) {
  const Index bits = w.bits, row_bytes = w.inputs * bits / 8, groups = w.inputs / w.group;
  // A load of 8 bytes may reach into the next row, but not past the array.
  if (w.group % 8 || row_bytes < 8 || (row + 1 == w.count * w.outputs && bits < 8)) return false;
  static thread_local Scratch scratch;
  float *scales = scratch.of<float>(2 * groups), *biases = scales + groups;
  widen(w.type, w.scales, row * groups, groups, scales);
  w.biases ? widen(w.type, w.biases, row * groups, groups, biases)
           : void(std::fill_n(biases, groups, 0.f));

  using Ints = int32_t __attribute__((vector_size(32)));
  const Ints starts = Ints{0, 1, 2, 3, 4, 5, 6, 7} * int32_t(bits), shifts = starts & 7;
  const Ints two_bytes = (starts >> 3) * 0x0101 + int32_t(0x80800100);
  const uint8_t* bytes = w.data + row * row_bytes;
  const Index group = w.group;
  const auto run = [&](const auto& level) {
    for (Index g = 0; g < groups; ++g) {
      __builtin_prefetch(bytes + 4096, 0, 2);
      const __m256 scale = _mm256_set1_ps(scales[g]), bias = _mm256_set1_ps(biases[g]);
      for (Index i = 0; i < group; i += 8, bytes += bits, out += 8) {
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
  return true;
}
#else
inline bool decode_vectors(const Matrices&, Index, float*) { return false; }
#endif

// Both ways of decoding round alike.
inline void decode(const Matrices& w, Index row, float* out) {
  if (!w.bits) return widen(w.type, w.data, row * w.inputs, w.inputs, out);
  if (decode_vectors(w, row, out)) return;
  const uint8_t* bytes = w.data + row * (w.inputs * w.bits / 8);
  const float row_scale = w.row_scales ? w.row_scales[row] : 1;
  for (Index first = 0; first < w.inputs; first += w.group) {
    const Index at = (row * w.inputs + first) / w.group;
    const float scale = widen(w.type, w.scales, at),
                bias = w.biases ? widen(w.type, w.biases, at) : 0;
    for (Index k = first; k < first + w.group; ++k) {
      const Index byte = k * w.bits / 8, shift = k * w.bits % 8;
      const unsigned pair = bytes[byte] | (shift + w.bits > 8 ? bytes[byte + 1] << 8 : 0);
      out[k] = w.levels[pair >> shift & ((1 << w.bits) - 1)] * scale * row_scale + bias;
    }
  }
}
