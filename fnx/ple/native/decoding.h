// From a record to floats. `encodings.py` describes each codec in these terms.
#pragma once

#include <algorithm>
#include <cstring>

#include "../../ops/vocabulary.h"

namespace fnx::table {

enum class Packing : Index {
  kLowestFirst,  // a stream of bits
  kNibblePlanes  // GGUF's: the low halves of all bytes, then the high halves
};

// A record is a row of blocks. Places are bytes from a block's start, or -1 for what it lacks.
struct Encoding {
  Index blocks, block_bytes, values, group;
  Packing packing;
  Index bits, codes_at, fifth_bits_at;
  const float* levels;  // what each code stands for; null for 32 bits
  Index scales_at, biases_at, scale_bits;
  const float* scale_levels;
  Index rounds_to_bfloat16;  // both the product and the sum
  double overall_scale;
};

template <typename Value>
Value load(const uint8_t* bytes) {
  Value value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

inline float number(const uint8_t* bytes, Index bits, const float* levels, Index index) {
  if (bits == 32) return load<float>(bytes + 4 * index);
  return levels[bits == 16 ? load<uint16_t>(bytes + 2 * index) : bytes[index]];
}

inline float rounded_to_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const uint32_t nearest = bits + 0x7fff + (bits >> 16 & 1);
  bits = value == value ? nearest & 0xffff0000 : (bits & 0x80000000) | 0x7fc00000;
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

inline void decode_levels(const Encoding& form, const uint8_t* block, float* __restrict out) {
  const uint8_t* codes = block + form.codes_at;
  const Index bits = form.bits, half = form.values / 2;
  if (form.packing == Packing::kNibblePlanes) {
    const uint32_t fifths = form.fifth_bits_at < 0 ? 0 : load<uint32_t>(block + form.fifth_bits_at);
    for (Index k = 0; k < half; ++k) {
      out[k] = form.levels[(codes[k] & 15) | (fifths >> k & 1) << 4];
      out[half + k] = form.levels[codes[k] >> 4 | (fifths >> (half + k) & 1) << 4];
    }
  } else if (bits == 4) {  // the commonest
    for (Index k = 0; k < half; ++k) {
      out[2 * k] = form.levels[codes[k] & 15];
      out[2 * k + 1] = form.levels[codes[k] >> 4];
    }
  } else if (bits >= 8) {
    for (Index k = 0; k < form.values; ++k) out[k] = number(codes, bits, form.levels, k);
  } else {
    for (Index k = 0; k < form.values; ++k) {
      const Index byte = k * bits / 8, shift = k * bits % 8;
      const int pair = codes[byte] | (shift + bits > 8 ? codes[byte + 1] << 8 : 0);
      out[k] = form.levels[pair >> shift & ((1 << bits) - 1)];
    }
  }
}

inline void scale_groups(const Encoding& form, const uint8_t* block, float* __restrict out) {
  for (Index index = 0; index * form.group < form.values; ++index, out += form.group) {
    const auto field = [&](Index at) {
      return number(block + at, form.scale_bits, form.scale_levels, index);
    };
    const float scale = field(form.scales_at);
    for (Index k = 0; k < form.group; ++k) out[k] *= scale;
    if (form.biases_at < 0) continue;
    const float bias = field(form.biases_at);
    if (form.rounds_to_bfloat16) {
      for (Index k = 0; k < form.group; ++k)
        out[k] = rounded_to_bfloat16(rounded_to_bfloat16(out[k]) + bias);
    } else {
      for (Index k = 0; k < form.group; ++k) out[k] += bias;
    }
  }
}

inline void decode(const Encoding& form, const uint8_t* record, float* out) {
  for (Index block = 0; block < form.blocks; ++block) {
    decode_levels(form, record, out);
    if (form.scales_at >= 0) scale_groups(form, record, out);
    const float scale = float(form.overall_scale);
    if (scale != 1) std::for_each(out, out + form.values, [=](float& value) { value *= scale; });
    record += form.block_bytes;
    out += form.values;
  }
}

}  // namespace fnx::table
