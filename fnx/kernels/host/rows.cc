#include "rows.h"

#include <array>

#include "subnormals.h"

namespace fnx {
namespace {

template <int Count, int Alignment>
FNX_INLINE void load_words(const uint8_t* bytes, uint32_t* words) {
  std::memcpy(words, bytes, 4 * Count);
}

template <class Entries>
FNX_INLINE uint32_t look_up(Entries, uint32_t quad) {
  static constexpr uint32_t kWords[] = {Entries::word(0), Entries::word(1), Entries::word(2),
                                        Entries::word(3)};
  const uint8_t* entries = reinterpret_cast<const uint8_t*>(kWords);
  uint32_t found = 0;
  for (int shift = 0; shift < 32; shift += 8)
    found |= uint32_t(entries[quad >> shift & 15]) << shift;
  return found;
}

#include "../formats/one_row.h"

template <class Format>
void decode_steps(const Form& form, const MatrixRows& part, Index row, float* __restrict out) {
  for (int step = 0; step * kStep < form.inputs; ++step, out += kStep) {
    const Unpacked found = unpack_step<Format>(form, part, row, step);
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(found.quads);
    for (int half = 0; half < 2; ++half) {
      const float scale = found.scales[half], bias = found.biases[half];
      // Adding a bias of 0 would lose the sign of a zero.
      const float added =
          (Format::kIsPacked ? part.biases != nullptr : Format::kHasBias) ? bias : -0.f;
      for (int k = 16 * half; k < 16 * (half + 1); ++k)
        out[k] = spec::dequantised(codes[k] - found.centre, scale, 1.f, added);
    }
  }
}

// What each code stands for, since FP8 and FP4 take long to work out.
template <Levels kLevels, int Bits>
const float* every_level() {
  static const auto levels = [] {
    std::array<float, 1 << Bits> all;
    for (size_t code = 0; code < all.size(); ++code) all[code] = level_of(kLevels, Bits, code);
    return all;
  }();
  return levels.data();
}

void decode_levels(const Form& form, const uint8_t* bytes, float* __restrict out) {
  const int count = form.inputs;
  if (form.levels == Levels::kFP8 || form.encoding == Encoding::kPlain) {
    const float* levels = every_level<Levels::kFP8, 8>();
    for (int k = 0; k < count; ++k) out[k] = levels[bytes[k]];
  } else if (form.levels == Levels::kFP4) {
    const float* levels = every_level<Levels::kFP4, 4>();
    for (int k = 0; k < count; k += 2) {
      out[k] = levels[bytes[k / 2] & 15];
      out[k + 1] = levels[bytes[k / 2] >> 4];
    }
  } else {
    for (int k = 0; k < count; ++k)
      out[k] = level_of(form.levels, form.bits, code_at(form.bits, bytes, k));
  }
}

void decode_columns(const Form& form, const MatrixRows& part, Index row, float* __restrict out) {
  decode_levels(form, part.data + row * form.row_bytes, out);
  const float row_scale = part.scale_of(row);
  for (int first = 0, group = form.group; first < form.inputs; first += group) {
    const auto [scale, bias] = factors_at(form, part, row, first);
    const float added = part.biases ? bias : -0.f;
    for (int k = first; k < first + group; ++k)
      out[k] = spec::dequantised(out[k], scale, row_scale, added);
  }
}

template <Float kType>
void widen(const uint8_t* bytes, Index count, float* __restrict out) {
  for (Index k = 0; k < count; ++k) out[k] = float_at(kType, bytes, k);
}

}  // namespace

void decode_row(const Form& form, const MatrixRows& part, Index row, float* out) {
  const KeepingSubnormals mode;
  if (form.encoding == Encoding::kPlain) {
    const uint8_t* bytes = part.data + row * form.row_bytes;
    if (form.type == Float::kF32) return widen<Float::kF32>(bytes, form.inputs, out);
    if (form.type == Float::kBF16) return widen<Float::kBF16>(bytes, form.inputs, out);
    if (form.type == Float::kF16) return widen<Float::kF16>(bytes, form.inputs, out);
    return decode_levels(form, bytes, out);
  }
  // Steps have integer levels and one scale, but FP4 has a negative zero, and may have two scales.
  const bool is_fp4 = form.encoding == Encoding::kPacked && form.levels == Levels::kFP4;
  const auto by_steps = [&](auto format) { decode_steps<decltype(format)>(form, part, row, out); };
  if (is_fp4 || part.scale_of(row) != 1 || !with_format(form, by_steps))
    decode_columns(form, part, row, out);
}

int groups_with_one_scale(const Form& form) {
  int groups = 0;
  with_format(form, [&](auto format) { groups = is_split<decltype(format)>(form) ? 1 : 2; });
  return groups;
}

void unpack_row(const Form& form, const MatrixRows& part, Index row, spec::WeightGroup* out) {
  Unpacked (*unpack)(const Form&, const MatrixRows&, Index, int) = nullptr;
  with_format(form, [&](auto format) { unpack = unpack_step<decltype(format)>; });
  for (int step = 0; step * kStep < form.inputs; ++step) {
    const Unpacked found = unpack(form, part, row, step);
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(found.quads);
    for (int half = 0; half < 2; ++half, ++out) {
      for (int k = 0; k < 16; ++k) out->levels[k] = codes[16 * half + k] - int(found.centre);
      out->scale = found.scales[half];
      out->bias = found.biases[half];
    }
  }
}

}  // namespace fnx
