// Included first, it imitates the instructions of amx.cc that SIMDe lacks.
#include "simde_avx512.h"

union Tile {
  float floats[16][16];
  uint16_t halves[16][32];
};
inline thread_local Tile tile_registers[8];

inline float from_bfloat16(uint32_t half) {
  float value;
  std::memcpy(&value, &(half <<= 16), sizeof value);
  return value;
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig(shapes) (void)(shapes)  // every tile is whole
#define _tile_release() void()
#define _tile_zero(tile) tile_registers[tile] = {}

inline void _tile_loadd(int tile, const void* first, int stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(tile_registers[tile].floats[row], (const char*)first + row * stride, 64);
}

inline void _tile_stored(int tile, void* first, int stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy((char*)first + row * stride, tile_registers[tile].floats[row], 64);
}

inline void _tile_dpbf16ps(int sums, int left, int right) {
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 32; ++k) {
      const float factor = from_bfloat16(tile_registers[left].halves[row][k]);
      const uint16_t* terms = tile_registers[right].halves[k / 2] + k % 2;
      for (int column = 0; column < 16; ++column)
        tile_registers[sums].floats[row][column] += factor * from_bfloat16(terms[2 * column]);
    }
  }
}

#define _mm512_cvtne2ps_pbh rounded_halves
inline simde__m512i rounded_halves(simde__m512 high, simde__m512 low) {
  const simde__m512 both[] = {low, high};
  uint32_t wide[32];
  uint16_t narrow[32];
  std::memcpy(wide, both, sizeof wide);
  for (int i = 0; i < 32; ++i) narrow[i] = (wide[i] + 0x7fff + (wide[i] >> 16 & 1)) >> 16;
  return simde_mm512_loadu_si512(narrow);
}

#undef _mm512_maskz_loadu_epi16
#define _mm512_maskz_loadu_epi16 chosen_halves
inline simde__m512i chosen_halves(uint32_t mask, const uint16_t* halves) {
  uint16_t chosen[32];
  for (int i = 0; i < 32; ++i) chosen[i] = mask >> i & 1 ? halves[i] : 0;
  return simde_mm512_loadu_si512(chosen);
}

#undef _mm512_reduce_ps
#define _mm512_reduce_ps(x, downwards) simde_mm512_sub_ps(x, floors(x))
inline simde__m512 floors(simde__m512 x) {
  for (int i = 0; i < 16; ++i) x[i] = std::floor(x[i]);
  return x;
}
