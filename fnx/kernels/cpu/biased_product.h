// The vision tower's layers. Their rows come by the hundred, which pays for transposing the matrix
// so that each output has a lane of a band.

// `bands` gets one for each input.
inline void transpose_band(const BiasedProduct& a, Index first_output, Band* bands) {
  constexpr Index kSquare = 32;
  for (Index first = 0; first < a.inputs; first += kSquare) {
    const Index count = std::min(kSquare, a.inputs - first);
    for (Index lane = 0; lane < kBandLanes; ++lane) {
      const Index output = std::min(first_output + lane, a.outputs - 1);
      float values[kSquare];
      widen(a.type, a.weights, output * a.inputs + first, count, values);
      for (Index k = 0; k < count; ++k) bands[first + k][lane] = values[k];
    }
  }
}

inline void map_rows(const BiasedProduct& a, const Band* matrix, Index first_row, Index rows) {
  static thread_local Scratch for_inputs, for_sums;
  float* const x = for_inputs.of<float>(rows * a.inputs);
  std::copy_n(a.x + first_row * a.inputs, rows * a.inputs, x);
  if (a.type == Float::kBF16) round_to_bfloat16(x, rows * a.inputs);
  Band* const sums = for_sums.of<Band>(rows);
  for (Index output = 0; output < a.outputs; output += kBandLanes, matrix += a.inputs) {
    const Index lanes = std::min(kBandLanes, a.outputs - output);
    Band bias = {};
    std::copy_n(a.bias + output, lanes, &bias[0]);
    std::fill_n(sums, rows, bias);
    float* const out = a.out + first_row * a.outputs + output;
    for (Index k = 0; k < a.inputs; k += spec::kProductRun) {
      const Index count = std::min<Index>(spec::kProductRun, a.inputs - k);
      in_tiles<kBandRows>(0, rows, [&](Index row, auto size) {
        for (Index i = 0; !k && i < size * kBandVectors; ++i)
          __builtin_prefetch(out + (row + i % size) * a.outputs + i / size * kLanes, 1, 2);
        add_outer_products<size>(x + row * a.inputs + k, a.inputs, 1, matrix + k, count,
                                 sums + row);
      });
    }
    for (Index row = 0; row < rows; ++row) std::copy_n(&sums[row][0], lanes, out + row * a.outputs);
  }
}

void biased_product(const BiasedProduct& a) {
  const Index bands = (a.outputs + kBandLanes - 1) / kBandLanes;
  const std::unique_ptr<Band[]> matrix(new Band[bands * a.inputs]);
  parallel(bands, a.outputs * a.inputs,
           [&](Index band) { transpose_band(a, band * kBandLanes, &matrix[band * a.inputs]); });
  const Index most = round_up(rows_per_task(a.rows, 4 * a.inputs), kBandRows);
  parallel((a.rows + most - 1) / most, a.rows * a.outputs * a.inputs, [&](Index task) {
    map_rows(a, matrix.get(), task * most, std::min(most, a.rows - task * most));
  });
}
