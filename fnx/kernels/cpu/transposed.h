// Products with a matrix's transpose, which carry gradients back to its inputs. They read each
// format where it lies, and sum in float32.

// Some rows of a matrix as floats. They are kept in strips of columns, so that one strip stays in
// the first cache while the tokens pass.
struct Panel {
  static constexpr int kRows = 64, kVectors = kLanes == 16 ? 4 : 2, kStrip = kVectors * kLanes;
  float* values;

  float* at(Index row, Index column) const {
    return values + column / kStrip * kStrip * kRows + row * kStrip + column % kStrip;
  }
};

// Fills a panel with `count` rows of a part, from its row `first`.
inline void fill_by_rows(const Form& form, const MatrixRows& part, Index first, Index count,
                         const Panel& panel) {
  static thread_local Scratch scratch;
  float* decoded = scratch.of<float>(form.inputs);
  for (Index row = 0; row < count; ++row) {
    decode(form, part, first + row, decoded);
    for (Index k = 0; k < round_up(form.inputs, Panel::kStrip); k += kLanes)
      store(panel.at(row, k), k < form.inputs ? load_some(decoded + k, form.inputs - k) : Vec{});
  }
}

// A step has a lane for each row, so its codes are transposed while they are still bytes.
[[gnu::noinline]] inline void put_step(const Codes& codes, float centre, Index row, Index column,
                                       const Panel& panel) {
  uint32_t quads[kLanes][8];
  for (int i = 0; i < 8; ++i) {
    for (int lane = 0; lane < kLanes; ++lane) quads[lane][i] = codes.quads[i][lane];
  }
  for (int k = 0; k < 32; k += kLanes) {
    const int half = k / 16;
    float* out = panel.at(row, column + k);
    for (int lane = 0; lane < kLanes; ++lane, out += Panel::kStrip) {
      const uint8_t* bytes = reinterpret_cast<const uint8_t*>(quads[lane]) + k;
      const Vec levels = to_floats(Ints(to_words(load_bytes(bytes)))) - centre;
      store(out, fused(levels, splat(codes.scales[half][lane]), splat(codes.biases[half][lane])));
    }
  }
}

// The columns are left in the format's own order.
inline void fill_by_steps(const AnyFormat& format, const Form& form, const MatrixRows& part,
                          Index first, Index count, const Panel& panel) {
  for (Index row = 0; row < count; row += kLanes) {
    Index column = 0;
    static thread_local TileScratch scratch;
    const Tile tile =
        tile_at(form, part, first + row, 1, first + count - 1, kLanes * form.row_bytes, scratch);
    for_each_whole_step(format, tile, [&](const Codes& codes, float centre) {
      put_step(codes, centre, row, column, panel);
      column += kStep;
    });
    for (; column % Panel::kStrip; column += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) store(panel.at(row + lane, column), Vec{});
    }
  }
}

// Adds to each token's sums a strip's `count` rows, each times that token's gradient for the row.
template <int Tokens>
[[gnu::noinline]] void add_strip(const float* strip, Index count, const float* gradients,
                                 float* sums) {
  Vec held[Tokens][Panel::kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < Tokens * Panel::kVectors; ++i)
    held[i / Panel::kVectors][i % Panel::kVectors] = load(sums + i * kLanes);
  for (Index row = 0; row < count; ++row, strip += Panel::kStrip) {
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const Vec gradient = splat(gradients[t * Panel::kRows + row]);
#pragma GCC unroll 4
      for (int v = 0; v < Panel::kVectors; ++v)
        held[t][v] = fused(load(strip + v * kLanes), gradient, held[t][v]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Tokens * Panel::kVectors; ++i)
    store(sums + i * kLanes, held[i / Panel::kVectors][i % Panel::kVectors]);
}

inline void transpose_pass(const Product& p, const Pass& pass, const AnyFormat& format) {
  const Form& form = p.form;
  const Index columns = round_up(form.inputs, Panel::kStrip), height = form.outputs / form.parts;
  static thread_local Scratch scratch;
  const Panel panel = {
      scratch.of<float>((Panel::kRows + pass.tokens) * columns + pass.tokens * Panel::kRows)};
  float* const sums = panel.values + Panel::kRows * columns;  // [strips, tokens, a strip's columns]
  float* const gradients = sums + pass.tokens * columns;      // [tokens, the panel's rows]
  const auto sums_at = [&](Index token, Index k) {
    return sums + (k / Panel::kStrip * pass.tokens + token) * Panel::kStrip + k % Panel::kStrip;
  };
  std::fill_n(sums, pass.tokens * columns, 0.f);

  for (Index number = 0; number < form.parts; ++number) {
    const MatrixRows part = p.source.part(pass.matrix, number);
    for (Index first = 0; first < height; first += Panel::kRows) {
      const Index count = std::min<Index>(Panel::kRows, height - first);
      format.unpack ? fill_by_steps(format, form, part, first, count, panel)
                    : fill_by_rows(form, part, first, count, panel);
      for (Index t = 0; t < pass.tokens; ++t) {
        const float* own = p.x + pass.origins[t] * form.outputs + number * height + first;
        std::copy_n(own, count, gradients + t * Panel::kRows);
      }
      for (Index k = 0; k < columns; k += Panel::kStrip) {
        in_tiles<6>(0, pass.tokens, [&](Index token, auto size) {
          add_strip<size>(panel.at(0, k), count, gradients + token * Panel::kRows,
                          sums_at(token, k));
        });
      }
    }
  }

  for (Index t = 0; t < pass.tokens; ++t) {
    float* out = p.out + pass.origins[t] * form.inputs;
    for (Index k = 0; k < form.inputs; ++k) out[column_at(format.order, k)] = *sums_at(t, k);
  }
}

// Here x has a row of the matrix's outputs for each row of the result.
void transposed_matmul(const Product& p) {
  const AnyFormat format = any_format(p.form);
  // A pass is one thread's, and decodes the whole matrix.
  const Index most_tokens = std::clamp<Index>(round_up(p.rows / thread_count(), 12), 12, 132);
  for_each_arrival(p, p.form.outputs, p.form.inputs, most_tokens, [&](std::vector<Pass>& passes) {
    parallel(passes.size(), p.rows * p.form.outputs * p.form.inputs,
             [&](Index number) { transpose_pass(p, passes[number], format); });
  });
}
