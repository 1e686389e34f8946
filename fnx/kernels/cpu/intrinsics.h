// The instruction set's vector of floats, as the formulas of `spec/` see it.
#pragma once

#if FNX_AVX2
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns of the undefined vectors in its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <arm_neon.h>
#endif

#include "../spec/lanes.h"

namespace fnx {

#if FNX_AVX512
constexpr int kLanes = 16;
#define FNX_X86(name) _mm512_##name
#elif FNX_AVX2
constexpr int kLanes = 8;
#define FNX_X86(name) _mm256_##name
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <>
struct Lanes<Vec> {
  using Ints = fnx::Ints;
  using Words = fnx::Words;

  FNX_INLINE static Vec to_floats(Ints value) { return __builtin_convertvector(value, Vec); }
  FNX_INLINE static Ints truncated(Vec value) { return __builtin_convertvector(value, Ints); }
#if FNX_AVX512
  FNX_INLINE static bool any(Ints truth) {
    return _mm512_test_epi32_mask(__m512i(truth), __m512i(truth));
  }
#elif FNX_AVX2
  FNX_INLINE static bool any(Ints truth) { return _mm256_movemask_ps(Vec(truth)); }
#else
  FNX_INLINE static bool any(Ints truth) { return vmaxvq_u32(uint32x4_t(truth)); }
#endif
#if FNX_AVX2
  FNX_INLINE static Vec root(Vec value) { return FNX_X86(sqrt_ps)(value); }
  FNX_INLINE static Vec fused(Vec a, Vec b, Vec c) { return FNX_X86(fmadd_ps)(a, b, c); }
#else
  FNX_INLINE static Vec root(Vec value) { return Vec(vsqrtq_f32(float32x4_t(value))); }
  FNX_INLINE static Vec fused(Vec a, Vec b, Vec c) {
    return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
  }
#endif
};

}  // namespace fnx
