// A row of plain floats or of packed codes, as floats.

inline void round_to_bfloat16(float* values, Index count) {
  for (Index k = 0; k < count; ++k) values[k] = rounded_to_bfloat16(values[k]);
}

inline void decode_fp8(const Form& form, const MatrixRows& part, Index row, float* out) {
  static thread_local Scratch scratch;
  const uint8_t* bytes = part.data + row * form.row_bytes;
  const Index group = form.group, groups = form.inputs / group;
  const Index stored = (groups + form.groups_per_scale - 1) / form.groups_per_scale;
  float* scales = scratch.of<float>(stored);
  widen(form.type, part.scales, row / form.rows_per_scale * stored, stored, scales);
  const float row_scale = part.scale_of(row);
  for (Index g = 0; g < groups; ++g, out += group, bytes += group) {
    const float scale = scales[form.groups_per_scale > 1 ? g / form.groups_per_scale : g];
    for (Index k = 0; k < group; k += 64) __builtin_prefetch(bytes + k + 4096);
    for (Index k = 0; k < group; k += kLanes) {
      const Vec scaled = from_fp8(load_bytes(bytes + k)) * scale;
      store(out + k, row_scale == 1 ? scaled : scaled * row_scale);
    }
  }
}

inline void decode(const Form& form, const MatrixRows& part, Index row, float* out) {
  if (form.encoding == Encoding::kPlain) {
    widen(form.type, part.data + row * form.row_bytes, 0, form.inputs, out);
    // A mapped matrix is rounded here, as a resident one was when it was loaded.
    if (form.rounds_inputs && form.type != Float::kBF16) round_to_bfloat16(out, form.inputs);
  } else if (form.levels == Levels::kFP8 && form.group % kLanes == 0 && !part.biases) {
    decode_fp8(form, part, row, out);
  } else {
    decode_row(form, part, row, out);
  }
}
