// A vector of floats as wide as the instruction set, and the one dot product built on it.
// Fused multiply-adds are written out: the compiler is told to make none of its own.

// CXX='c++ -DFNX_WIDE' gives AVX-512's lanes and tiles on any processor, to test them.
#if defined(__AVX512F__) || defined(FNX_WIDE)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bf16 = uint16_t;

template <class To>
inline To read(const void* at) {
  To value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

inline Index round_up(Index value, Index step) { return (value + step - 1) / step * step; }
inline Vec splat(float value) { return value - Vec{}; }
inline void store(float* at, Vec value) { std::memcpy(at, &value, sizeof value); }
inline Vec load(const float* at) { return read<Vec>(at); }

inline Vec load(const Bf16* at) {
#if defined(__AVX512F__)
  return Vec(Words(_mm512_cvtepu16_epi32(read<__m256i>(at))) << 16);
#elif defined(__AVX2__) && !defined(FNX_WIDE)
  return Vec(Words(_mm256_cvtepu16_epi32(read<__m128i>(at))) << 16);
#else
  return Vec(__builtin_convertvector(read<Halves>(at), Words) << 16);
#endif
}

inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && !defined(FNX_WIDE)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

template <class Lanes>
inline float total(Lanes value) {
  using Four = float __attribute__((vector_size(16)));
  Four sum = read<Four>(&value);
  for (size_t at = 16; at < sizeof value; at += 16) sum += read<Four>((char*)&value + at);
  sum += Four{sum[2], sum[3], sum[2], sum[3]};
  return sum[0] + sum[1];
}

inline float widen(Float type, const void* array, Index i) {
  if (type == Float::kF32) return static_cast<const float*>(array)[i];
  uint32_t bits;
  if (type == Float::kFP8) {  // E4M3 is a float16 with fewer bits, divided by 256
    bits = static_cast<const uint8_t*>(array)[i];
    if ((bits & 0x7f) == 0x7f) return NAN;
    const uint16_t half = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return 256 * widen(Float::kF16, &half, 0);
  }
  bits = static_cast<const uint16_t*>(array)[i];
  if (type == Float::kBF16) return read<float>(&(bits <<= 16));
#ifdef __F16C__
  return _cvtsh_ss(bits);
#else
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const uint32_t normal = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float magnitude = exponent ? read<float>(&normal) : fraction * 0x1p-24f;
  return bits >> 15 ? -magnitude : magnitude;
#endif
}

inline void widen(Float type, const void* array, Index first, Index count, float* out) {
  Index i = 0;
  const uint16_t* halves = static_cast<const uint16_t*>(array) + first;
  if (type == Float::kF32) {
    std::memcpy(out, static_cast<const float*>(array) + first, 4 * (i = count));
  } else if (type == Float::kBF16) {
    for (; i + kLanes <= count; i += kLanes) store(out + i, load(halves + i));
  }
#ifdef __F16C__
  for (; type == Float::kF16 && i + 8 <= count; i += 8) {
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(read<__m128i>(halves + i)));
  }
#endif
  for (; i < count; ++i) out[i] = widen(type, array, first + i);
}

// The dot products of O rows with T tokens. Lane i sums, in order, the terms whose index is i
// modulo the lanes, so a product does not depend on its tile. Inlined, its sums get spilled.
template <int O, int T, class Weight>
[[gnu::noinline]] void dot_products(const Weight* const (&rows)[O], const float* x, Index x_stride,
                                    Index count, float (&out)[T][O]) {
  Vec sums[T][O] = {};
  for (Index k = 0; k < count; k += kLanes) {
    Vec weights[O];
    for (int o = 0; o < O; ++o) weights[o] = load(rows[o] + k);
    for (int o = 0; o < O; ++o) __builtin_prefetch(rows[o] + k + 384);
    for (int t = 0; t < T; ++t) {
      const Vec inputs = load(x + t * x_stride + k);
      for (int o = 0; o < O; ++o) sums[t][o] = multiply_add(weights[o], inputs, sums[t][o]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < T * O; ++i) out[i / O][i % O] = total(sums[i / O][i % O]);
}

// Calls run(first, size) on tiles of `Most` and one smaller, with the size as a constant.
template <int Most, class Run>
inline void in_tiles(Index first, Index stop, const Run& run) {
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
