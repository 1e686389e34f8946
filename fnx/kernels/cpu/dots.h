// The integer products of each instruction set. A lane is one row of a matrix, so no sum ever
// crosses lanes.

#if FNX_VNNI
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// Whether products come in pairs, as 16-bit sums.
constexpr bool kSumsPairs = kLanes >= 8 && !kHasVnni;

// 32 inputs of one token, rounded to 8 bits. Each half has a scale: `multiples` of the token's
// unit.
struct Step {
  int32_t quads[8];
  int32_t multiples[2];
  float sums[2];  // of each half in units, or of both in the first if they share a weight's scale
  // What turns the sums of codes into those of levels. With VNNI they come before the multiples.
  // Otherwise they come after, and are joined as `sums` are.
  int32_t corrections[2];
};

// What `add_dots` takes for a half's multiple.
inline int32_t stored_multiple(int32_t multiple) {
  // The instruction that widens the pairs applies it for free.
  return kSumsPairs ? multiple * kEachHalf : multiple;
}

// VNNI takes signed codes raised by 128.
constexpr int raising_of(int largest) { return kHasVnni && largest == kSigned ? 128 : 0; }

template <int kLargest>
FNX_INLINE Words for_dots(Words quad) {
  return quad ^ raising_of(kLargest) * kEachByte;
}

// Codes whose largest falls in one of these classes are multiplied by the same instructions.
constexpr int class_of(int largest) {
  if (largest == kSigned) return kSigned;
  if (kSumsPairs && largest < 64) return largest < 32 ? 31 : 63;
  return 127;
}

// What a step's arithmetic depends on. It is a constant wherever that pays.
struct Traits {
  bool has_bias, is_split;
  bool has_centre;              // or else the levels are the codes
  bool has_magnitudes = false;  // which are then the quads of the next `Codes`
};

// Whether a product takes the magnitudes of such codes apart from their signs.
constexpr bool takes_magnitudes(int largest) { return kSumsPairs && largest == kSigned; }

FNX_INLINE void put_magnitudes([[maybe_unused]] Codes* codes) {
#if FNX_AVX2
  for (int q = 0; q < 8; ++q)
    codes[1].quads[q] = Words(FNX_X86(abs_epi8)(Register(codes->quads[q])));
#endif
}

#if FNX_VNNI
// Adds one half of a step's levels, times its inputs and their multiple, for each tile and token.
template <int kLargest, int Tiles, int Tokens>
FNX_INLINE void add_dots(const Codes* codes, const Step* const (&steps)[Tokens], int half,
                         Traits traits, Ints (&sums)[Tiles][Tokens]) {
  Register dots[Tiles][Tokens];
  FNX_UNROLLED
  for (int i = 0; i < Tiles * Tokens; ++i)
    dots[i / Tokens][i % Tokens] =
        FNX_X86(set1_epi32)(traits.has_centre ? steps[i % Tokens]->corrections[half] : 0);
  FNX_UNROLLED
  for (int q = 4 * half; q < 4 * half + 4; ++q) {
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i) {
      Register& dot = dots[i % Tiles][i / Tiles];
      const Register quad = Register(codes[i % Tiles].quads[q]);
      const Register x = FNX_X86(set1_epi32)(steps[i / Tiles]->quads[q]);
#if FNX_AVX512
      dot = _mm512_dpbusd_epi32(dot, quad, x);
#else
      dot = _mm256_dpbusd_avx_epi32(dot, quad, x);
#endif
    }
  }
  FNX_UNROLLED
  for (int i = 0; i < Tiles * Tokens; ++i)
    sums[i % Tiles][i / Tiles] +=
        Ints(dots[i % Tiles][i / Tiles]) * steps[i / Tiles]->multiples[half];
}

#else
template <int Tiles, int Tokens>
FNX_INLINE void add_corrections(const Step* const (&steps)[Tokens], int half, Traits traits,
                                Ints (&sums)[Tiles][Tokens]) {
  if (!traits.has_centre || (half && !traits.is_split)) return;
  FNX_UNROLLED
  for (int i = 0; i < Tiles * Tokens; ++i)
    sums[i % Tiles][i / Tiles] += steps[i / Tiles]->corrections[half];
}

#if FNX_AVX2
// One side of a product must be unsigned, so signed codes give their signs to the inputs.
FNX_INLINE Register with_signs(Register x, Register codes) {
#if FNX_AVX512
  return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(codes), Register{}, x);
#else
  return _mm256_sign_epi8(x, codes);
#endif
}

// Each quad meets every token in turn, so that no sum waits for another, and none is spilled. The
// empty statements keep the compiler to that order.
template <int kLargest, int Tiles, int Tokens>
FNX_INLINE void add_dots(const Codes* codes, const Step* const (&steps)[Tokens], int half,
                         Traits traits, Ints (&sums)[Tiles][Tokens]) {
  constexpr int kTogether = kLargest < 32 ? 4 : kLargest < 64 ? 2 : 1;  // quads that fit 16 bits
  const auto keep = []([[maybe_unused]] auto& value) __attribute__((always_inline)) {
#if !FNX_AVX512 || defined(__AVX512F__)  // an emulated vector fits no register
    if (Tokens > 1) asm volatile("" : "+v"(value));
#endif
  };
  add_corrections(steps, half, traits, sums);
  Register pairs[Tiles][Tokens];
  FNX_UNROLLED
  for (int q = 4 * half; q < 4 * half + 4; ++q) {
    Register quads[Tiles], magnitudes[Tiles];
    FNX_UNROLLED
    for (int tile = 0; tile < Tiles; ++tile) {
      quads[tile] = Register(codes[tile].quads[q]);
      keep(quads[tile]);
      magnitudes[tile] = kLargest != kSigned     ? quads[tile]
                         : traits.has_magnitudes ? Register(codes[1].quads[q])
                                                 : FNX_X86(abs_epi8)(quads[tile]);
      if (kLargest == kSigned) keep(magnitudes[tile]);
    }
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i) {
      const int tile = i % Tiles, t = i / Tiles;
      Register x = FNX_X86(set1_epi32)(steps[t]->quads[q]);
      if (kLargest == kSigned) x = with_signs(x, quads[tile]);
      const Register own = FNX_X86(maddubs_epi16)(magnitudes[tile], x);
      pairs[tile][t] = q % kTogether ? FNX_X86(add_epi16)(pairs[tile][t], own) : own;
      if (kTogether > 1) keep(pairs[tile][t]);
      if ((q + 1) % kTogether) continue;
      const Register multiple = FNX_X86(set1_epi32)(steps[t]->multiples[half]);
      sums[tile][t] += Ints(FNX_X86(madd_epi16)(pairs[tile][t], multiple));
      keep(sums[tile][t]);
    }
  }
}

#else
template <int kLargest, int Tiles, int Tokens>
FNX_INLINE void add_dots(const Codes* codes, const Step* const (&steps)[Tokens], int half,
                         Traits traits, Ints (&sums)[Tiles][Tokens]) {
  add_corrections(steps, half, traits, sums);
  FNX_UNROLLED
  for (int i = 0; i < Tiles * Tokens; ++i) {
    const Words* quads = codes[i % Tiles].quads + 4 * half;
    const int8x16_t x = read<int8x16_t>(steps[i / Tiles]->quads + 4 * half);
    int32x4_t sum = vdotq_laneq_s32(vdupq_n_s32(0), int8x16_t(quads[0]), x, 0);
    sum = vdotq_laneq_s32(sum, int8x16_t(quads[1]), x, 1);
    sum = vdotq_laneq_s32(sum, int8x16_t(quads[2]), x, 2);
    sum = vdotq_laneq_s32(sum, int8x16_t(quads[3]), x, 3);
    sums[i % Tiles][i / Tiles] += Ints(sum) * steps[i / Tiles]->multiples[half];
  }
}
#endif
#endif
