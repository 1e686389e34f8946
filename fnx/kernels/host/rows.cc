#include "rows.h"

#include "../arithmetic.h"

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
void decode_steps(const Form& form, const Part& part, Index row, float* __restrict out) {
  for (int step = 0; step * kStep < form.inputs; ++step, out += kStep) {
    const Unpacked found = unpack_step<Format>(form, part, row, step);
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(found.quads);
    for (int half = 0; half < 2; ++half) {
      const float scale = found.scales[half], bias = found.biases[half];
      // Adding a bias of 0 would lose the sign of a zero.
      const float added =
          (Format::kIsPacked ? part.biases != nullptr : Format::kHasBias) ? bias : -0.f;
      for (int k = 16 * half; k < 16 * (half + 1); ++k)
        out[k] = (codes[k] - found.centre) * scale + added;
    }
  }
}

void decode_columns(const Form& form, const Part& part, Index row, float* __restrict out) {
  const uint8_t* bytes = part.data + row * form.row_bytes;
  const float row_scale = part.scale_of(row);
  for (int first = 0; first < form.inputs; first += form.group) {
    const auto [scale, bias] = factors_at(form, part, row, first);
    const float added = part.biases ? bias : -0.f;
    for (int k = first; k < first + form.group; ++k)
      out[k] = level_at(form.levels, form.bits, bytes, k) * scale * row_scale + added;
  }
}

template <Float kType>
void widen(const uint8_t* bytes, Index count, float* __restrict out) {
  for (Index k = 0; k < count; ++k) out[k] = float_at(kType, bytes, k);
}

}  // namespace

void decode_row(const Form& form, const Part& part, Index row, float* out) {
  if (form.encoding == Encoding::kPlain) {
    const auto of_type = form.type == Float::kF32    ? widen<Float::kF32>
                         : form.type == Float::kBF16 ? widen<Float::kBF16>
                         : form.type == Float::kF16  ? widen<Float::kF16>
                                                     : widen<Float::kFP8>;
    return of_type(part.data + row * form.row_bytes, form.inputs, out);
  }
  // Steps have integer levels and one scale, but FP4 has a negative zero, and may have two scales.
  const bool is_fp4 = form.encoding == Encoding::kPacked && form.levels == Levels::kFP4;
  const auto by_steps = [&](auto format) { decode_steps<decltype(format)>(form, part, row, out); };
  if (is_fp4 || part.scale_of(row) != 1 || !with_format(form, by_steps))
    decode_columns(form, part, row, out);
}

}  // namespace fnx
