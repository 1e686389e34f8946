// The kernels for any processor: loops around the definitions in `spec/`, and nothing else.
#include "../host/rows.h"
#include "../spec/attention.h"
#include "../spec/delta.h"
#include "../spec/product.h"
#include "../spec/selection.h"
#include "../spec/streams.h"
#include "draw.h"
#include "interpreter.h"
#include "passes.h"

namespace fnx {
namespace {

using spec::Strided;
using Floats = std::vector<float>;

constexpr Index kRowsPerTask = 16, kTokensPerPass = 96;

Floats widened(Float type, const void* array, Index first, Index count) {
  Floats values(count);
  for (Index k = 0; k < count; ++k) values[k] = float_at(type, array, first + k);
  return values;
}

Floats rounded_if(bool is_rounded, Floats values) {
  if (is_rounded) std::transform(values.begin(), values.end(), values.begin(), rounded_to_bfloat16);
  return values;
}

Floats values_of(const Form& form, const MatrixRows& part, Index row) {
  Floats values(form.inputs);
  decode_row(form, part, row, values.data());
  return rounded_if(form.rounds_inputs && form.encoding == Encoding::kPlain, std::move(values));
}

// weigh(part, row) gives a function from a row of x to their product.
template <class Weigh>
void multiply(const Product& p, const Weigh& weigh) {
  const Form& form = p.form;
  const Index height = form.outputs / form.parts;
  const Index tasks = (form.outputs + kRowsPerTask - 1) / kRowsPerTask;
  for_each_arrival(
      p, form.inputs, form.outputs, kTokensPerPass, [&](const std::vector<Pass>& passes) {
        for (const Pass& pass : passes) {
          std::vector<MatrixRows> parts;
          for (Index i = 0; i < form.parts; ++i) parts.push_back(p.source.part(pass.matrix, i));
          parallel(tasks, 8 * pass.tokens * form.outputs * form.inputs, [&](Index task) {
            const Index stop = std::min(form.outputs, (task + 1) * kRowsPerTask);
            for (Index output = task * kRowsPerTask; output < stop; ++output) {
              const auto times = weigh(parts[output / height], output % height);
              for (const Index* row = pass.origins; row < pass.origins + pass.tokens; ++row)
                p.out[*row * form.outputs + output] = times(*row / p.uses);
            }
          });
        }
      });
}

void matmul(const Product& p) {
  const Form& form = p.form;
  const Index width = form.inputs, tokens = p.rows / std::max<Index>(p.uses, 1);
  const int together = form.rounds_inputs ? groups_with_one_scale(form) : 0;
  if (!together) {
    const Floats x = rounded_if(form.rounds_inputs, {p.x, p.x + tokens * width});
    return multiply(p, [&](const MatrixRows& part, Index row) {
      return [&, values = values_of(form, part, row)](Index t) {
        return spec::interleaved_sum(width, Strided{values.data()}, Strided{x.data() + t * width});
      };
    });
  }
  const Index groups = width / spec::kGroup;
  std::vector<spec::RoundedGroup> x(tokens * groups);
  Floats units(tokens);
  for (Index t = 0; t < tokens; ++t)
    units[t] = spec::round_inputs(p.x + t * width, width, &x[t * groups]);
  multiply(p, [&](const MatrixRows& part, Index row) {
    std::vector<spec::WeightGroup> weights(groups);
    unpack_row(form, part, row, weights.data());
    return [&, weights = std::move(weights)](Index t) {
      return spec::integer_product(weights.data(), &x[t * groups], groups, together, units[t]);
    };
  });
}

void transposed_matmul(const Product& p) {
  const Form& form = p.form;
  const Index height = form.outputs / form.parts;
  std::fill_n(p.out, p.rows * form.inputs, 0.f);
  for_each_arrival(
      p, form.outputs, form.inputs, kTokensPerPass, [&](const std::vector<Pass>& passes) {
        parallel(passes.size(), 8 * p.rows * form.outputs * form.inputs, [&](Index number) {
          const Pass& pass = passes[number];
          for (Index output = 0; output < form.outputs; ++output) {
            const MatrixRows part = p.source.part(pass.matrix, output / height);
            const Floats values = values_of(form, part, output % height);
            for (const Index* row = pass.origins; row < pass.origins + pass.tokens; ++row) {
              const float gradient = p.x[*row * form.outputs + output];
              float* const sums = p.out + *row * form.inputs;
              for (Index k = 0; k < form.inputs; ++k)
                sums[k] = spec::fused(values[k], gradient, sums[k]);
            }
          }
        });
      });
}

void biased_product(const BiasedProduct& a) {
  const Floats x = rounded_if(a.type == Float::kBF16, {a.x, a.x + a.rows * a.inputs});
  parallel(a.outputs, 8 * a.rows * a.outputs * a.inputs, [&](Index output) {
    const Floats weights = widened(a.type, a.weights, output * a.inputs, a.inputs);
    for (Index row = 0; row < a.rows; ++row) {
      a.out[row * a.outputs + output] =
          spec::biased_product(weights.data(), x.data() + row * a.inputs, a.inputs, a.bias[output]);
    }
  });
}

// Calls run(batch row, index of a token's head, the memory's place) for each head of each row.
template <class Run>
void for_each_memory(const Delta& d, const Run& run) {
  const Index size = d.key_width * d.value_width;
  parallel(d.batch * d.heads, 32 * d.batch * d.heads * d.tokens * size, [&](Index task) {
    const Index row = task / d.heads;
    run(row, [&](Index t) { return (row * d.tokens + t) * d.heads + task % d.heads; }, task * size);
  });
}

void write_token(const Delta& d, Index at, const float* deltas, float* memory) {
  const float decay = spec::fading(d.log_decays[at]), *delta = deltas + at * d.value_width;
  for (Index k = 0; k < d.key_width; ++k, memory += d.value_width) {
    for (Index j = 0; j < d.value_width; ++j)
      memory[j] = spec::remember(memory[j], decay, d.keys[at * d.key_width + k], delta[j]);
  }
}

void delta_rule(const Delta& d, const float* queries, const float* values, const float* betas,
                float* outputs, float* deltas) {
  for_each_memory(d, [&](Index, const auto& place_of, Index start) {
    Floats memory(d.memory + start, d.memory + start + d.key_width * d.value_width);
    for (Index t = 0; t < d.tokens; ++t) {
      const Index at = place_of(t), first = at * d.value_width;
      const auto recall = [&](const float* probes, Index j) {
        return spec::recall(probes + at * d.key_width, {&memory[j], d.value_width}, d.key_width);
      };
      const float decay = spec::fading(d.log_decays[at]);
      for (Index j = 0; j < d.value_width; ++j)
        deltas[first + j] = spec::delta_of(values[first + j], recall(d.keys, j), decay, betas[at]);
      write_token(d, at, deltas, memory.data());
      for (Index j = 0; j < d.value_width; ++j) outputs[first + j] = recall(queries, j);
    }
  });
}

void advance_memory(const Delta& d, const float* deltas, const int32_t* starts,
                    const int32_t* stops, float* advanced) {
  for_each_memory(d, [&](Index row, const auto& place_of, Index start) {
    std::memmove(advanced + start, d.memory + start, 4 * d.key_width * d.value_width);
    for (Index t = std::max(starts[row], 0); t < std::min<Index>(stops[row], d.tokens); ++t)
      write_token(d, place_of(t), deltas, advanced + start);
  });
}

void attention(const Attention& a) {
  const Index queries = a.batch * a.tokens * a.heads;
  parallel(queries, 16 * queries * (a.positions[0] + a.tokens) * a.width, [&](Index query) {
    const Attention::Keys keys(a, query / a.heads, query % a.heads / (a.heads / a.key_heads));
    std::vector<Index> places(keys.count);
    for (Index n = 0; n < keys.count; ++n) places[n] = keys.place(n);
    const auto score = [&](Index n) {
      const auto key = [&](Index k) { return float_at(a.type, a.keys, places[n] + k); };
      return spec::sparse_score(a.queries + query * a.width, key, a.width);
    };
    const auto value = [&](Index n, Index k) { return float_at(a.type, a.values, places[n] + k); };
    spec::attend(keys.count, a.width, score, value, a.out + query * a.width);
  });
}

void dense_attention(const DenseAttention& a) {
  parallel(a.heads * a.patches, 16 * a.heads * a.patches * a.count * a.width, [&](Index query) {
    const Index head = query / a.patches, first = head * a.patches * a.width;
    const auto score = [&](Index n) {
      return spec::dense_score(a.queries + query * a.width, a.keys + first + n * a.width, a.width);
    };
    const auto value = [&](Index n, Index k) { return a.values[first + n * a.width + k]; };
    float* const out = a.out + (query % a.patches * a.heads + head) * a.width;
    spec::attend(a.count, a.width, score, value, out);
  });
}

void offer_blocks(const Selection& s, Index token, Index finished, Best& best) {
  for (int32_t block = 0; block < finished; ++block) {
    const Floats key = widened(s.type, s.pooled, s.place(token, block), s.width);
    const auto match = [&](Index h) {
      const Strided query = {s.queries + (token * s.heads + h) * s.width};
      return spec::interleaved_sum(s.width, query, Strided{key.data()});
    };
    best.offer(spec::rank_of(spec::block_score(s.heads, spec::score_scale(s.width), match), block));
  }
}

void select_blocks(const Selection& s) { select_with(s, offer_blocks); }

void rms_norm(const Streams& s, const float* offsets, float epsilon) {
  parallel(s.tokens * s.count, 16 * s.tokens * s.count * s.width, [&](Index stream) {
    const Strided x = {s.x + stream * s.width}, offset = {offsets + stream % s.count * s.width};
    const float scale = spec::inverse_rms(spec::interleaved_sum(s.width, x, x), s.width, epsilon);
    for (Index k = 0; k < s.width; ++k)
      s.out[stream * s.width + k] = spec::normed(x(k), scale, offset(k));
  });
}

void gated_mean(const Streams& s, const float* gates) {
  parallel(s.tokens, 64 * s.tokens * s.count * s.width, [&](Index token) {
    for (Index k = 0; k < s.width; ++k) {
      const Index first = token * s.count * s.width + k;
      const Strided gate = {gates + first, s.width}, x = {s.x + first, s.width};
      s.out[token * s.width + k] = spec::gated_mean<float>(s.count, gate, x);
    }
  });
}

void causal_conv(const Convolution& c) {
  parallel(c.batch * c.tokens, 32 * c.batch * c.tokens * c.channels * c.width, [&](Index token) {
    for (Index k = 0; k < c.channels; ++k) {
      const auto input = [&](Index i) { return c.input(token, i)[k]; };
      c.out[token * c.channels + k] =
          spec::convolved<float>(c.width, Strided{c.taps + k, c.channels}, input);
    }
  });
}

void tokenwise(const Tokenwise& program) { interpret(program, execute_plainly); }

}  // namespace

extern const Kernels portable = FNX_KERNELS(float);

}  // namespace fnx
