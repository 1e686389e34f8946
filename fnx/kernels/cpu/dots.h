// The integer products of each instruction set. A lane is one row of a matrix, so no sum ever
// crosses lanes.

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

// What `dot` takes for a half's multiple.
inline int32_t stored_multiple(int32_t multiple) {
#if FNX_AVX2 && !FNX_VNNI
  return multiple * 0x00010001;  // the instruction that widens the sums applies it for free
#else
  return multiple;
#endif
}

// VNNI takes signed codes raised by 128.
constexpr int raising_of([[maybe_unused]] int largest) {
#if FNX_VNNI
  if (largest == kSigned) return 128;
#endif
  return 0;
}

template <int kLargest>
FNX_INLINE Words for_dots(Words quad) {
  return quad ^ raising_of(kLargest) * kEachByte;
}

// Codes whose largest falls in one of these classes are multiplied by the same instructions.
constexpr int class_of(int largest) {
  if (largest == kSigned) return kSigned;
#if FNX_AVX2 && !FNX_VNNI
  if (largest < 64) return largest < 32 ? 31 : 63;
#endif
  return 127;
}

#if !FNX_VNNI
// One half of a step: four quads of codes, of at most `kLargest`, times 16 inputs and their
// multiple.
template <int kLargest>
FNX_INLINE Ints dot(const Words* codes, const Step& step, int half) {
  const int32_t* inputs = step.quads + 4 * half;
#if FNX_AVX2
  const auto pairs = [&](int i) {
    const Register weights = Register(codes[i]), x = FNX_X86(set1_epi32)(inputs[i]);
    if (kLargest != kSigned) return FNX_X86(maddubs_epi16)(weights, x);
      // One side must be unsigned, so the weights' signs move to the inputs.
#if FNX_AVX512
    const Register moved = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), Register{}, x);
#else
    const Register moved = _mm256_sign_epi8(x, weights);
#endif
    return FNX_X86(maddubs_epi16)(FNX_X86(abs_epi8)(weights), moved);
  };
  const Register multiple = FNX_X86(set1_epi32)(step.multiples[half]);
  const auto widened = [&](Register sums) { return Ints(FNX_X86(madd_epi16)(sums, multiple)); };
  const auto add = [](Register a, Register b) { return FNX_X86(add_epi16)(a, b); };
  // As many pairs are added in 16 bits as cannot overflow them.
  if (kLargest < 32) return widened(add(add(pairs(0), pairs(1)), add(pairs(2), pairs(3))));
  if (kLargest < 64) return widened(add(pairs(0), pairs(1))) + widened(add(pairs(2), pairs(3)));
  return (widened(pairs(0)) + widened(pairs(1))) + (widened(pairs(2)) + widened(pairs(3)));
#else
  const int8x16_t x = read<int8x16_t>(inputs);
  int32x4_t sum = vdotq_laneq_s32(vdupq_n_s32(0), int8x16_t(codes[0]), x, 0);
  sum = vdotq_laneq_s32(sum, int8x16_t(codes[1]), x, 1);
  sum = vdotq_laneq_s32(sum, int8x16_t(codes[2]), x, 2);
  sum = vdotq_laneq_s32(sum, int8x16_t(codes[3]), x, 3);
  return Ints(sum) * step.multiples[half];
#endif
}

#endif

// What a step's arithmetic depends on. It is a constant wherever that pays.
struct Traits {
  bool has_bias, is_split;
  bool has_centre;              // or else the levels are the codes
  bool has_magnitudes = false;  // which are then the quads of the next `Codes`
};

// Whether a product takes the magnitudes of such codes apart from their signs, a quad at a time.
constexpr bool takes_magnitudes(int largest) {
  return kLanes == 8 && largest == kSigned && !raising_of(largest);
}

FNX_INLINE void put_magnitudes([[maybe_unused]] Codes* codes) {
#if FNX_AVX2
  for (int q = 0; q < 8; ++q)
    codes[1].quads[q] = Words(FNX_X86(abs_epi8)(Register(codes->quads[q])));
#endif
}

// Adds one half of a step's levels, times its inputs and their multiple, for each tile and token.
template <int kLargest, int Tiles, int Tokens>
FNX_INLINE void add_dots(const Codes* codes, const Step* const (&steps)[Tokens], int half,
                         Traits traits, Ints (&sums)[Tiles][Tokens]) {
#if FNX_VNNI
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
#else
  if (traits.has_centre && (traits.is_split || !half)) {
    FNX_UNROLLED
    for (int i = 0; i < Tiles * Tokens; ++i)
      sums[i % Tiles][i / Tiles] += steps[i / Tiles]->corrections[half];
  }
#if FNX_AVX2 && !FNX_AVX512
  if constexpr (takes_magnitudes(kLargest)) {
    // Codes and their magnitudes do not all fit 16 registers, so each meets every token in turn.
    // The empty statements keep the compiler to that order.
    FNX_UNROLLED
    for (int q = 4 * half; q < 4 * half + 4; ++q) {
      __m256i signs = __m256i(codes->quads[q]);
      __m256i magnitudes =
          traits.has_magnitudes ? __m256i(codes[1].quads[q]) : _mm256_abs_epi8(signs);
      asm("" : "+x"(signs), "+x"(magnitudes));
      FNX_UNROLLED
      for (int t = 0; t < Tokens; ++t) {
        const __m256i x = _mm256_sign_epi8(_mm256_set1_epi32(steps[t]->quads[q]), signs);
        const __m256i pairs = _mm256_maddubs_epi16(magnitudes, x);
        sums[0][t] += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi32(steps[t]->multiples[half])));
        if (Tokens > 1) asm volatile("" : "+x"(sums[0][t]));
      }
    }
    return;
  }
#endif
  FNX_UNROLLED
  for (int i = 0; i < Tiles * Tokens; ++i)
    sums[i % Tiles][i / Tiles] +=
        dot<kLargest>(codes[i % Tiles].quads + 4 * half, *steps[i / Tiles], half);
#endif
}
