// Choosing a method for a product, and sharing it out among the threads.

// Some rows of one part of one matrix, times some prepared tokens.
struct Task {
  MatrixRows part;
  Index first, stop, tokens;
  const char* const* inputs;  // each token's, as its method has prepared them
  const Index* origins;       // each token's row of the output
  float* out;                 // at the part's first column
  Index width;

  template <class Item>
  const Item* input(Index token) const {
    return reinterpret_cast<const Item*>(inputs[token]);
  }
  float* outputs(Index token) const { return out + origins[token] * width; }
};

#include "decode.h"
#include "float_product.h"
#include "lanes.h"
// clang-format off
#include "../formats/formats.h"
#include "dots.h"
#include "rounding.h"
#include "tiles.h"
#include "steps.h"
#include "tile_sums.h"
#include "integer_product.h"
#include "decoded_product.h"
// clang-format on

struct Method {
  Index most_tokens;
  Index (*rows_per_tile)(Index tokens);
  Index (*input_bytes)(const Form&);
  void (*prepare)(const Form&, const float* x, char* prepared);
  void (*run)(const Form&, const Task&);

  template <class Kind>
  static Method of() {
    return {Kind::kMostTokens, Kind::rows_per_tile, Kind::input_bytes, Kind::prepare, Kind::run};
  }
};

Method method_for(const Form& form) {
  Method method = Method::of<FloatProduct>();
  with_format(form, [&](auto format) {
    using Format = decltype(format);
    method =
        form.rounds_inputs ? Method::of<IntegerProduct<Format>>() : Method::of<DecodedProduct>();
  });
  return method;
}

// Each row of x once, however many matrices it meets. They lie `input_bytes` apart.
const char* prepare(const Product& p, const Method& method) {
  const Index rows = p.rows / std::max<Index>(p.uses, 1), size = method.input_bytes(p.form);
  const Index together = std::clamp<Index>(rows / (2 * thread_count()), 1, 8);
  static thread_local Scratch scratch;
  char* prepared = scratch.of<char>(rows * size);
  parallel((rows + together - 1) / together, 16 * rows * p.form.inputs, [&](Index number) {
    for (Index row = number * together; row < std::min(rows, (number + 1) * together); ++row) {
      const float* x = p.x + row * p.form.inputs;
      if (!is_blank(x)) method.prepare(p.form, x, prepared + row * size);
    }
  });
  return prepared;
}

void multiply(const Product& p, const Method& method, const char* prepared,
              const std::vector<Pass>& passes) {
  const Form& form = p.form;
  const Index size = method.input_bytes(form);
  std::vector<const char*> inputs;
  for (const Pass& pass : passes) {
    for (Index t = 0; t < pass.tokens; ++t)
      inputs.push_back(prepared + pass.origins[t] / p.uses * size);
  }
  const Index rows = inputs.size();

  // Long runs of rows suit the memory, and enough of them let the threads finish together.
  std::vector<Task> tasks;
  const Index height = form.outputs / form.parts;
  Index left = rows * form.outputs, done = 0;
  for (const Pass& pass : passes) {
    for (Index number = 0; number < form.parts; ++number) {
      const MatrixRows part = p.source.part(pass.matrix, number);
      for (Index first = 0, count; first < height; first += count) {
        const Index share = left / (pass.tokens * thread_count());
        count = std::min(round_up(share + 1, method.rows_per_tile(pass.tokens)), height - first);
        left -= count * pass.tokens;
        tasks.push_back({part, first, first + count, pass.tokens, &inputs[done], pass.origins,
                         p.out + number * height, form.outputs});
      }
    }
    done += pass.tokens;
  }
  parallel(tasks.size(), rows * form.outputs * form.inputs,
           [&](Index number) { method.run(form, tasks[number]); });
}

void matmul(const Product& p) {
  const Method method = method_for(p.form);
  const char* prepared = prepare(p, method);
  for_each_arrival(p, p.form.inputs, p.form.outputs, method.most_tokens,
                   [&](std::vector<Pass>& passes) { multiply(p, method, prepared, passes); });
}
