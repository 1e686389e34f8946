// Included first, it has SIMDe run AVX-512 and VNNI on a processor that has only AVX2.
#include <algorithm>
#include <cmath>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// What Debian 12's SIMDe lacks or misnames.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm256_dpbusd_avx_epi32
#ifdef FAULTY  // the signed and the unsigned side swapped, which the check must notice
#define _mm256_dpbusd_avx_epi32(sum, a, b) simde_mm256_dpbusd_epi32(sum, b, a)
#else
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif

#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 widened_halves
inline simde__m512i widened_halves(simde__m256i halves) {
  uint16_t narrow[16];
  uint32_t wide[16];
  std::memcpy(narrow, &halves, sizeof narrow);
  std::copy_n(narrow, 16, wide);
  return simde_mm512_loadu_si512(wide);
}

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps widened_floats
inline simde__m512 widened_floats(simde__m256i halves) {
  const simde__m256 wide[] = {_mm256_cvtph_ps(simde_mm256_extracti128_si256(halves, 0)),
                              _mm256_cvtph_ps(simde_mm256_extracti128_si256(halves, 1))};
  return simde_mm512_loadu_ps(wide);
}

// SIMDe's own may round twice.
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps rounded_once
inline simde__m512 rounded_once(simde__m512 a, simde__m512 b, simde__m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

#undef _mm512_testn_epi16_mask
#define _mm512_testn_epi16_mask(a, b) simde__mmask32(~simde_mm512_test_epi16_mask(a, b))
