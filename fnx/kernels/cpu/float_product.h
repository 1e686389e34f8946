// Products in float32, a row at a time: for plain floats, FP8, and shapes that fill no step.

struct FloatProduct {
  static constexpr Index kMostTokens = 96;

  // Padded, so that rows of a power of two in length do not all fall in the same cache sets.
  static Index input_bytes(const Form& form) { return 4 * (round_up(form.inputs, 16) + 16); }

  static void prepare(const Form& form, const float* x, char* prepared) {
    float* out = reinterpret_cast<float*>(prepared);
    std::copy_n(x, form.inputs, out);
    if (form.rounds_inputs) round_to_bfloat16(out, form.inputs);
    std::fill(out + form.inputs, out + round_up(form.inputs, spec::kChains), 0.f);
    if (kIsByParity<Bf16> && form.type == Float::kBF16 && !must_decode(form))
      sort_by_parity(out, form.inputs);
  }

  static Index rows_per_tile(Index tokens) { return tokens > 4 ? kCachedRows : 12; }

  static void run(const Form& form, const Task& task) {
    const Index columns = round_up(form.inputs, spec::kChains);
    const bool is_decoded = must_decode(form);
    const Index for_few = is_decoded ? kRows : task.stop - task.first;
    const Index most = task.tokens <= kTokens ? for_few : kCachedRows;
    for (Index first = task.first; first < task.stop; first += most) {
      const Index count = std::min(most, task.stop - first);
      const uint8_t* stored = task.part.data + first * form.row_bytes;
      if (is_decoded) {
        static thread_local Scratch scratch;
        float* decoded = scratch.of<float>(most * columns);
        for (Index o = 0; o < count; ++o) {
          decode(form, task.part, first + o, decoded + o * columns);
          std::fill(decoded + o * columns + form.inputs, decoded + (o + 1) * columns, 0.f);
        }
        multiply_rows(form, task, first, count, decoded);
      } else if (form.type == Float::kBF16) {
        multiply_rows(form, task, first, count, reinterpret_cast<const Bf16*>(stored));
      } else {
        multiply_rows(form, task, first, count, reinterpret_cast<const float*>(stored));
      }
    }
  }

 private:
  static constexpr int kRows = kLanes == 16 ? 6 : 3, kTokens = 4;  // which fill the registers
  static constexpr Index kCachedRows = 36;  // which stay in the second cache while tokens pass

  static constexpr Index kStretch = 640;  // columns

  static bool must_decode(const Form& form) {
    const bool is_read_as_is =
        form.type == Float::kBF16 || (form.type == Float::kF32 && !form.rounds_inputs);
    return form.encoding != Encoding::kPlain || !is_read_as_is || form.inputs % spec::kChains;
  }

  // A tile's rows lie far apart, since memory is fastest when it is read in a few long streams.
  template <class Weight>
  static void multiply_rows(const Form& form, const Task& task, Index first, Index count,
                            const Weight* data) {
    const Index columns = round_up(form.inputs, spec::kChains);
    const Index apart = (count + kRows - 1) / kRows;
    in_tiles<kTokens>(0, task.tokens, [&](Index token, auto size) {
      const float* x[size];
      for (int t = 0; t < size; ++t) x[t] = task.input<float>(token + t);
      float* out[size];
      for (int t = 0; t < size; ++t) out[t] = task.outputs(token + t) + first;
      // Several passes need their columns in the first cache, so tiles then share a stretch of x.
      using Products = DotProducts<kRows, size, Weight>;
      const bool shares = Products::kTakesPasses && task.tokens > kTokens;
      const Index tiles = shares ? kCachedRows / kRows : 1,
                  stretch = Products::kTakesPasses ? kStretch : columns;
      const auto row = [&](Index tile, int o) { return std::min(tile + o * apart, count - 1); };
      Products products[kCachedRows / kRows];
      for (Index lowest = 0; lowest < apart; lowest += tiles) {
        const Index some = std::min(tiles, apart - lowest);
        for (Index k = 0; k < columns; k += stretch) {
          for (Index i = 0; i < some; ++i) {
            const Weight* rows[kRows];
            for (int o = 0; o < kRows; ++o) rows[o] = data + row(lowest + i, o) * columns;
            const Index next = i + 1 < some ? columns : stretch - i * columns;
            products[i].add(rows, x, k, std::min(k + stretch, columns),
                            Products::kTakesPasses ? next : 384);
          }
        }
        for (Index i = 0; i < some; ++i) {
          float sums[size][kRows];
          products[i].sum(sums);
          for (int o = 0; o < kRows; ++o) {
            for (int t = 0; t < size; ++t) out[t][row(lowest + i, o)] = sums[t][o];
          }
        }
      }
    });
  }
};
