// Narrow floats and rounding, a value at a time, on the host and on a card.
#pragma once

#include <cmath>

#include "formats/form.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace fnx {

template <class To, class From>
FNX_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// It is right on a thread that flushes subnormals, too.
FNX_INLINE float from_float16(uint16_t bits) {
#ifdef __CUDACC__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (112 << 23);
  const uint32_t subnormal = bits_as<uint32_t>(int32_t(magnitude) * 0x1p-24f);
  const uint32_t finite = magnitude < 0x400 ? subnormal : normal;
  return bits_as<float>((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | bits >> 15 << 31);
#endif
}

// E4M3 is a float16 with fewer bits, divided by 256. Its largest code is NaN.
FNX_INLINE float from_fp8(uint32_t byte) {
  const uint32_t magnitude = (byte & 127) == 127 ? 0x7e00 : (byte & 127) << 7;
  return 256 * from_float16((byte & 128) << 8 | magnitude);
}

FNX_INLINE float float_at(Float type, const void* array, Index i) {
  const uint8_t* bytes = static_cast<const uint8_t*>(array);
  if (type == Float::kF32) return read<float>(bytes + 4 * i);
  if (type == Float::kBF16) return bits_as<float>(uint32_t(read<uint16_t>(bytes + 2 * i)) << 16);
  if (type == Float::kF16) return from_float16(read<uint16_t>(bytes + 2 * i));
  if (type == Float::kFP8) return from_fp8(bytes[i]);
  const uint32_t exponent = bytes[i];
  return exponent == 255 ? NAN : bits_as<float>(exponent ? exponent << 23 : 1u << 22);
}

// To the nearest, and a tie to the even one.
FNX_INLINE float rounded_to_bfloat16(float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  const uint32_t nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return bits_as<float>(value == value ? nearest : (bits & 0x80000000) | 0x7fc00000);
}

}  // namespace fnx
