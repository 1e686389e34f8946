// A vector of floats as wide as the instruction set, and the one dot product built on it.
// Fused multiply-adds are written out: the compiler is told to make none of its own.

#if FNX_AVX512
constexpr int kLanes = 16;
#elif FNX_AVX2
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bf16 = uint16_t;

inline Index round_up(Index value, Index step) { return (value + step - 1) / step * step; }
inline Vec splat(float value) { return value - Vec{}; }
inline void store(float* at, Vec value) { std::memcpy(at, &value, sizeof value); }
inline Vec load(const float* at) { return read<Vec>(at); }
inline Vec as_floats(Words bits) { return Vec(bits); }
inline Vec to_floats(Ints value) { return __builtin_convertvector(value, Vec); }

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
#elif FNX_NEON
  return Vec(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(halves))));
#else
  const Words bits = to_words(halves), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23);
  const Words subnormal = Words(to_floats(Ints(magnitude)) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Vec((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | bits >> 15 << 31);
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
  return Vec(exponents == 255 ? Words(splat(NAN)) : exponents << 23);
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

inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if FNX_AVX512
  return _mm512_fmadd_ps(a, b, c);
#elif FNX_AVX2
  return _mm256_fmadd_ps(a, b, c);
#elif FNX_NEON
  return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// It rounds once on every processor, in software if need be.
inline Vec fused_multiply_add(Vec a, Vec b, Vec c) {
#if FNX_AVX2 || FNX_NEON
  return multiply_add(a, b, c);
#else
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#endif
}

// Below -87.7 it gives 0, and from 88.4 infinity.
inline Vec exponential(Vec x) {
  // exp(x) is 2^n exp(r), with |r| <= ln(2) / 2. Adding kRounder leaves n in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;
  const Vec power = x < -88 ? splat(-88) : x > 88.7f ? splat(88.7f) : x;
  const Vec rounded = power * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vec r = power - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = multiply_add(series, r, splat(term));
  return series * Vec((Words(rounded) + 127) << 23);
}

inline Vec sigmoid(Vec x) { return 1 / (1 + exponential(-x)); }

template <class Lanes>
inline float total(Lanes value) {
  using Four = float __attribute__((vector_size(16)));
  Four sum = read<Four>(&value);
  for (size_t at = 16; at < sizeof value; at += 16) sum += read<Four>((char*)&value + at);
  sum += Four{sum[2], sum[3], sum[2], sum[3]};
  return sum[0] + sum[1];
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

// The dot products of O rows with T tokens. Lane i sums, in order, the terms whose index is i
// modulo the lanes, so a product does not depend on its tile. Inlined, its sums get spilled.
template <int O, int T, class Weight>
[[gnu::noinline]] void dot_products(const Weight* const (&rows)[O], const float* const (&x)[T],
                                    Index count, float (&out)[T][O]) {
  Vec sums[T][O] = {};
  for (Index k = 0; k < count; k += kLanes) {
    Vec weights[O];
    for (int o = 0; o < O; ++o) weights[o] = load(rows[o] + k);
    for (int o = 0; o < O; ++o) __builtin_prefetch(rows[o] + k + 384);
    for (int t = 0; t < T; ++t) {
      const Vec inputs = load(x[t] + k);
      for (int o = 0; o < O; ++o) sums[t][o] = multiply_add(weights[o], inputs, sums[t][o]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < T * O; ++i) out[i / O][i % O] = total(sums[i / O][i % O]);
}

// The same for tokens that lie evenly apart.
template <int O, int T, class Weight>
FNX_INLINE void dot_products(const Weight* const (&rows)[O], const float* x, Index x_stride,
                             Index count, float (&out)[T][O]) {
  const float* tokens[T];
  for (int t = 0; t < T; ++t) tokens[t] = x + t * x_stride;
  dot_products(rows, tokens, count, out);
}

// Calls run(first, size) on tiles of `Most` and one smaller, with the size as a constant.
template <int Most, class Run>
FNX_INLINE void in_tiles(Index first, Index stop, const Run& run) {
  for (; first + Most <= stop; first += Most) run(first, std::integral_constant<int, Most>{});
  if constexpr (Most > 1) in_tiles<Most - 1>(first, stop, run);
}

// Memory that a thread reuses from call to call, aligned to a cache line.
class Scratch {
 public:
  template <class Item>
  Item* of(Index count) {
    const size_t lines = (count * sizeof(Item) + 63) / 64;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<Item*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// How many rows of that size a task should take: few enough to stay in the second cache, and to
// give every thread the same number of tasks.
inline Index rows_per_task(Index rows, Index row_bytes) {
  constexpr Index kCachedBytes = 1 << 20;
  const Index tasks = round_up(rows * row_bytes / kCachedBytes + 1, thread_count());
  return rows / tasks + 1;
}
