// Loading, storing and summing vectors.

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bf16 = uint16_t;
using spec::fused;

inline Vec splat(float value) { return spec::all<Vec>(value); }
inline void store(float* at, Vec value) { std::memcpy(at, &value, sizeof value); }
inline Vec load(const float* at) { return read<Vec>(at); }
inline Vec as_floats(Words bits) { return Vec(bits); }
inline Vec to_floats(Ints value) { return Lanes<Vec>::to_floats(value); }

// A short row is read through a zeroed vector, so its end is computed like the rest.
inline Vec load_some(const float* at, Index count) {
  if (count >= kLanes) return load(at);
  Vec some = {};
  std::memcpy(&some, at, 4 * count);
  return some;
}

inline void store_some(float* at, Index count, Vec value) {
  count >= kLanes ? store(at, value) : void(std::memcpy(at, &value, 4 * count));
}

inline Words to_words(Halves halves) {
#if FNX_AVX512
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif FNX_AVX2
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

inline Vec load(const Bf16* at) { return Vec(to_words(read<Halves>(at)) << 16); }

inline Vec from_float16(Halves halves) {
#if FNX_AVX512
  return _mm512_cvtph_ps(__m256i(halves));
#elif FNX_AVX2
  return _mm256_cvtph_ps(__m128i(halves));
#else
  return Vec(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(halves))));
#endif
}

FNX_INLINE Vec low_float16(Words word) {
  return from_float16(__builtin_convertvector(word, Halves));
}

// E4M3 is a float16 with fewer bits, divided by 256. Its largest code is NaN.
inline Vec from_fp8(Halves bytes) {
  const Halves magnitude = (bytes & 0x7f) << 7;
  return 256 * from_float16(magnitude | ((magnitude + 0x80) & 0x4000) | (bytes & 0x80) << 8);
}

// Each lane holds the bits of a float of one or two bytes.
FNX_INLINE Vec from_narrow(Float type, Halves bits) {
  if (type == Float::kBF16) return Vec(to_words(bits) << 16);
  if (type == Float::kF16) return from_float16(bits);
  if (type == Float::kFP8) return from_fp8(bits);
  const Words exponents = to_words(bits);
  return Vec(exponents == 255 ? Words(splat(NAN))
             : exponents == 0 ? Words(splat(0x1p-127f))
                              : exponents << 23);
}

inline Halves load_bytes(const uint8_t* at) {
#if FNX_AVX512
  return Halves(_mm256_cvtepu8_epi16(read<__m128i>(at)));
#elif FNX_AVX2
  return Halves(_mm_cvtepu8_epi16(_mm_set_epi64x(0, read<int64_t>(at))));
#else
  return Halves{at[0], at[1], at[2], at[3]};
#endif
}

constexpr int kParts = spec::kChains / kLanes;  // vectors that hold an interleaved sum's chains

using Four = float __attribute__((vector_size(16)));

// `spec::folded`, for chains that lie in order across the lanes of `kParts` vectors. This leaves
// the last four sums to be folded.
FNX_INLINE Four folded_to_four(const Vec* parts) {
  const Four* fours = reinterpret_cast<const Four*>(parts);
  return (fours[0] + fours[2]) + (fours[1] + fours[3]);
}

FNX_INLINE float total(const Vec* parts) {
  Four sum = folded_to_four(parts);
  sum += Four{sum[2], sum[3], sum[2], sum[3]};
  return sum[0] + sum[1] + 0.f;
}

// Four totals at once, which share their shuffles. The even chains may lie before the odd ones.
FNX_INLINE Four totals(const Vec* const (&each)[4], bool is_by_parity) {
  const auto halved = [](Four a, Four b) {
    return Four{a[0], a[1], b[0], b[1]} + Four{a[2], a[3], b[2], b[3]};
  };
  const auto folded = [&](const auto& four) {
    const Four a = halved(four(each[0]), four(each[1])), b = halved(four(each[2]), four(each[3]));
    return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]};
  };
  const auto in_order = [](const Vec* parts) { return folded_to_four(parts); };
  const auto of_parity = [](int odd) {
    return [odd](const Vec* parts) {
      const Four* fours = reinterpret_cast<const Four*>(parts) + 2 * odd;
      return fours[0] + fours[1];
    };
  };
  return (is_by_parity ? folded(of_parity(0)) + folded(of_parity(1)) : folded(in_order)) + 0.f;
}

// `a(k, count)` and `b(k, count)` give up to `count` factors from k on, and then zeros.
template <class A, class B>
FNX_INLINE float interleaved_sum(Index count, const A& a, const B& b) {
  Vec parts[kParts] = {};
  const auto add = [&](Index first, Index left) __attribute__((always_inline)) {
    FNX_UNROLLED
    for (int part = 0; part < kParts; ++part) {
      const Index k = first + part * kLanes, some = left - part * kLanes;
      if (some > 0) parts[part] = fused(a(k, some), b(k, some), parts[part]);
    }
  };
  Index first = 0;
  for (; first + spec::kChains <= count; first += spec::kChains) add(first, spec::kChains);
  add(first, count - first);
  return total(parts);
}

inline void widen(Float type, const void* array, Index first, Index count, float* out) {
  if (type == Float::kF32) return void(std::memcpy(out, (const char*)array + 4 * first, 4 * count));
  const Index size = type >= Float::kFP8 ? 1 : 2;
  const uint8_t* bytes = static_cast<const uint8_t*>(array) + first * size;
  const auto vector = [&](const uint8_t* at) {
    return from_narrow(type, size == 1 ? load_bytes(at) : read<Halves>(at));
  };
  Index i = 0;
  for (; type == Float::kBF16 && i + kLanes <= count; i += kLanes)
    store(out + i, load(reinterpret_cast<const Bf16*>(bytes) + i));
  for (; i + kLanes <= count; i += kLanes) store(out + i, vector(bytes + i * size));
  if (i == count) return;
  uint8_t rest[2 * kLanes] = {};
  std::memcpy(rest, bytes + i * size, (count - i) * size);
  store_some(out + i, count - i, vector(rest));
}

// Calls run(first, size) on tiles of `Most` and one smaller, with the size as a constant.
template <int Most, class Run>
FNX_INLINE void in_tiles(Index first, Index stop, const Run& run) {
  for (; first + Most <= stop; first += Most) run(first, std::integral_constant<int, Most>{});
  if constexpr (Most > 1) in_tiles<Most - 1>(first, stop, run);
}

// How many rows of that size a task should take: few enough to stay in the second cache, and to
// give every thread the same number of tasks.
inline Index rows_per_task(Index rows, Index row_bytes) {
  constexpr Index kCachedBytes = 1 << 20;
  const Index tasks = round_up(rows * row_bytes / kCachedBytes + 1, thread_count());
  return rows / tasks + 1;
}
