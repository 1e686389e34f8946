// Products as `spec::integer_product`. Their sums of integers are exact, in `dp4a` and in the
// tensor cores alike, so only the chain of floats has an order.
#pragma once

#include "products.h"
#include "rounding.h"

namespace fnx::cuda {

constexpr int kRunSteps = spec::kProductRun / kStep;

struct alignas(16) StepFactors {
  float scales[2], biases[2];
};

// One step of a row of weights, with its codes less 128, since both instructions take signed bytes.
struct SignedStep {
  Quads halves[2];
  StepFactors factors;
};

// The products of both halves' signed codes with their inputs' bytes.
struct alignas(8) Dots {
  int32_t halves[2];
};

// What a matrix's format decides.
struct Spans {
  int offset;  // a level is a signed code plus this
  bool is_split;

  FNX_DEVICE explicit Spans(const Form& form) : offset(0), is_split(false) {
    formats::with_format(form, [&](auto format) {
      using Format = decltype(format);
      offset = 128 * (Format::kLargest != formats::kSigned) - int(formats::centre_of<Format>(form));
      is_split = formats::is_split<Format>(form);
    });
  }

  FNX_DEVICE float with_step(float chain, StepFactors f, Dots dots, Multiples m) const {
    const auto with_span = [&](int half, int32_t dot, int32_t inputs) {
      chain = spec::with_bias(chain, f.biases[half], float(inputs));
      return chain = spec::with_levels(chain, f.scales[half], dot + offset * inputs);
    };
    const int32_t first = dots.halves[0] * m.each[0], second = dots.halves[1] * m.each[1];
    if (!is_split) return with_span(0, first + second, m.sums[0] + m.sums[1]);
    with_span(0, first, m.sums[0]);
    return with_span(1, second, m.sums[1]);
  }
};

FNX_DEVICE SignedStep signed_step(const Work& work, int output, int step) {
  Unpacked codes = {};
  unpack(work.form, work.part, work.weight_row(output), step, codes);
  SignedStep found = {{}, {{codes.scales[0], codes.scales[1]}, {codes.biases[0], codes.biases[1]}}};
#pragma unroll
  for (int i = 0; i < 8; ++i) found.halves[i / 4].words[i % 4] = codes.quads[i] ^ 0x80808080;
  return found;
}

// For a few rows, which each block rounds for itself. It takes `at_once` outputs at a time: first a
// thread has a step of one of them, then a run, and then the whole sum.
struct NarrowIntegerProducts : Products {
  const float* x;
  int at_once;
  FNX_FIELDS(routing, matrix, out, x, at_once)

  // Where each array begins in shared memory. `products.py` keeps their end within its size.
  struct Places {
    size_t factors, dots, chains, units, end;

    FNX_ANYWHERE Places(int rows, int steps, int at_once)
        : factors(rows * steps * sizeof(Rounded)),
          dots(factors + at_once * steps * sizeof(StepFactors)),
          chains(dots + rows * at_once * steps * sizeof(Dots)),
          units(chains + rows * at_once * pieces(steps, kRunSteps) * sizeof(float)),
          end(units + (rows + kWarps) * sizeof(float)) {}
  };
  size_t shared_bytes() const {
    return Places(routing.tile_rows, matrix.form.inputs / kStep, at_once).end;
  }

  FNX_DEVICE void operator()(Block block) const {
    const Work own = work(block);
    const int rows = own.tile.count, steps = own.steps, runs = pieces(steps, kRunSteps);
    if (!rows) return;
    own.read_ahead(0, 2 * at_once, 0, steps);
    const Spans spans(own.form);
    const Places places(rows, steps, at_once);
    Rounded* inputs = block.array<Rounded>(0);
    StepFactors* factors = block.array<StepFactors>(places.factors);  // [output, step]
    Dots* dots = block.array<Dots>(places.dots);                      // [output, row, step]
    float *chains = block.array<float>(places.chains), *units = block.array<float>(places.units);
    for (int row = 0; row < rows; ++row) {
      const float unit =
          round_row(x, input_row(own, row), steps, inputs + row * steps, units + rows);
      if (!thread()) units[row] = unit;
    }
    __syncthreads();
    for (int first = 0; first < own.outputs; first += at_once) {
      const int outputs = min(at_once, own.outputs - first);
      own.read_ahead(first + 2 * at_once, at_once, 0, steps);
#pragma unroll 1
      for (int i = thread(); i < outputs * steps; i += kThreads) {
        const int output = i / steps, step = i % steps;
        const SignedStep weights = signed_step(own, first + output, step);
        factors[i] = weights.factors;
        for (int row = 0; row < rows; ++row) {
          const Quads* halves = inputs[row * steps + step].halves;
          dots[(output * rows + row) * steps + step] = {
              {weights.halves[0].dot(halves[0]), weights.halves[1].dot(halves[1])}};
        }
      }
      __syncthreads();
      for (int i = thread(); i < outputs * rows * runs; i += kThreads) {
        const int sum = i / runs, start = i % runs * kRunSteps;
        float chain = 0;
#pragma unroll 4
        for (int step = start; step < min(start + kRunSteps, steps); ++step) {
          chain =
              spans.with_step(chain, factors[sum / rows * steps + step], dots[sum * steps + step],
                              inputs[sum % rows * steps + step].multiples);
        }
        chains[i] = chain;
      }
      __syncthreads();
      for (int sum = thread(); sum < outputs * rows; sum += kThreads) {
        float total = 0;
        for (int run = 0; run < runs; ++run) total += chains[sum * runs + run];
        put(own, sum % rows, first + sum / rows, total * units[sum % rows]);
      }
    }
  }
};

// For many rows, which `RoundInputs` has rounded: 64 of them by 128 outputs. A warp has 16 outputs,
// and takes the rows 8 at a time through the tensor cores.
struct WideIntegerProducts : Products {
  const Rounded* rounded;
  const float* units;
  FNX_FIELDS(routing, matrix, out, rounded, units)

  static constexpr int kEights = 8, kOutputs = 16 * kWarps, kSteps = kThreads / kOutputs;
  static constexpr int kResident = 1;

  struct Shared {
    SignedStep weights[kSteps][kOutputs];
    Rounded inputs[kSteps][8 * kEights];
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  // Of sum i in `multiply_bytes`.
  static FNX_DEVICE int output_of(int i) { return 16 * warp() + lane() / 4 + i / 2 * 8; }
  static FNX_DEVICE int row_of(int eight, int i) { return 8 * eight + lane() % 4 * 2 + i % 2; }

  FNX_DEVICE void operator()(Block block) const {
    const Work own = work(block);
    if (!own.tile.count) return;
    own.read_ahead(0, kOutputs, 0, kRunSteps);
    Shared& shared = block.as<Shared>();
    const Spans spans(own.form);
    const int eights = pieces(own.tile.count, 8);
    float totals[kEights][4] = {};
    for (int start = 0; start < own.steps; start += kRunSteps) {
      own.read_ahead(0, kOutputs, start + kRunSteps, kRunSteps);
      float chains[kEights][4] = {};
#pragma unroll 1
      for (int first = start; first < min(start + kRunSteps, own.steps); first += kSteps) {
        const int steps = min(kSteps, own.steps - first);
        const int line = thread() / kSteps, step = thread() % kSteps;
        __syncthreads();
        if (step < steps && line < 16 * pieces(own.outputs, 16))
          shared.weights[step][line] = signed_step(own, line, first + step);
        if (step < steps && line < 8 * eights)
          shared.inputs[step][line] = rounded[input_row(own, line) * own.steps + first + step];
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < steps && 16 * warp() < own.outputs; ++i)
          add_step(spans, shared.weights[i], shared.inputs[i], eights, chains);
      }
#pragma unroll
      for (int i = 0; i < 4 * kEights; ++i) totals[i / 4][i % 4] += chains[i / 4][i % 4];
    }
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) {
      const int row = row_of(i / 4, i % 4);
      put(own, row, output_of(i % 4), totals[i / 4][i % 4] * units[input_row(own, row)]);
    }
  }

  static FNX_DEVICE void add_step(const Spans& spans, const SignedStep* weights,
                                  const Rounded* inputs, int eights, float (&chains)[kEights][4]) {
    const SignedStep &upper = weights[output_of(0)], &lower = weights[output_of(2)];
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      if (eight >= eights) continue;
      int32_t dots[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto quad = [&](const auto& step) { return step.halves[half].words[lane() % 4]; };
        multiply_bytes(quad(upper), quad(lower), quad(inputs[8 * eight + lane() / 4]), dots[half]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        chains[eight][i] =
            spans.with_step(chains[eight][i], (i < 2 ? upper : lower).factors,
                            {{dots[0][i], dots[1][i]}}, inputs[row_of(eight, i)].multiples);
      }
    }
  }
};

}  // namespace fnx::cuda
