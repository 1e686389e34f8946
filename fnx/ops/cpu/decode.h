// A row of plain floats or of packed codes, as floats.

constexpr int8_t kIQ4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
// FP4's values, doubled and raised by 12 so that they are unsigned integers.
constexpr int8_t kFP4Levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

inline void round_to_bfloat16(float* values, Index count) {
  for (Index k = 0; k < count; ++k) {
    const uint32_t bits = read<uint32_t>(values + k);
    const uint32_t nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    const uint32_t kept = values[k] == values[k] ? nearest : bits;
    values[k] = read<float>(&kept);
  }
}

inline void decode_levels(const Form& form, const uint8_t* bytes, float* out) {
  if (form.levels == Levels::kFP8) return widen(Float::kFP8, bytes, 0, form.inputs, out);
  const int centre = form.levels == Levels::kCentred ? 1 << (form.bits - 1) : 0;
  for (Index k = 0; k < form.inputs; ++k) {
    const Index byte = k * form.bits / 8, shift = k * form.bits % 8;
    const int pair = bytes[byte] | (shift + form.bits > 8 ? bytes[byte + 1] << 8 : 0);
    const int code = pair >> shift & ((1 << form.bits) - 1);
    out[k] = form.levels == Levels::kFP4   ? (kFP4Levels[code] - 12) / 2.f
             : form.levels == Levels::kIQ4 ? kIQ4Levels[code]
                                           : code - centre;
  }
}

inline void decode(const Form& form, const Part& part, Index row, float* out) {
  const uint8_t* bytes = part.data + row * form.row_bytes;
  if (form.encoding == Encoding::kPlain) {
    widen(form.type, bytes, 0, form.inputs, out);
    // A mapped matrix is rounded here, as a resident one was when it was loaded.
    if (form.rounds_inputs && form.type != Float::kBF16) round_to_bfloat16(out, form.inputs);
    return;
  }
  static thread_local Scratch scratch;
  const Index group = form.group, groups = form.inputs / group;
  float *scales = scratch.of<float>(2 * groups), *biases = scales + groups;
  const Index stored = (groups + form.groups_per_scale - 1) / form.groups_per_scale;
  const Index first_scale = row / form.rows_per_scale * stored;
  widen(form.type, part.scales, first_scale, stored, scales);
  part.biases ? widen(form.type, part.biases, first_scale, stored, biases)
              : void(std::fill_n(biases, stored, 0.f));
  const bool is_vector_fp8 = form.levels == Levels::kFP8 && group % kLanes == 0;
  if (!is_vector_fp8) decode_levels(form, bytes, out);
  const float row_scale = part.scale_of(row);
  for (Index g = 0; g < groups; ++g, out += group) {
    const Index own = form.groups_per_scale > 1 ? g / form.groups_per_scale : g;
    const float scale = scales[own] * row_scale, bias = biases[own];
    if (is_vector_fp8) {
      for (Index k = 0; k < group; k += 64) __builtin_prefetch(bytes + g * group + k + 4096);
      for (Index k = 0; k < group; k += kLanes)
        store(out + k,
              multiply_add(from_fp8(load_bytes(bytes + g * group + k)), splat(scale), splat(bias)));
    } else {
      for (Index k = 0; k < group; ++k) out[k] = out[k] * scale + bias;
    }
  }
}
