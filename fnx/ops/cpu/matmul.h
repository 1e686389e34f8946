// Sorting rows by their matrix, and sharing the products out among the threads.

// One task: some rows of one matrix, counted through the whole stack, times some prepared tokens.
struct Block {
  Index first, stop, tokens;
  const char* inputs;
  const Index* origins;  // each token's row of x
  float* out;
  Index outputs, matrix_start;

  float& output(Index row, Index token) const {
    return out[origins[token] * outputs + row - matrix_start];
  }
};

#include "decode.h"
#include "float_product.h"
#include "nibble_product.h"

template <class Method>
void multiply(const Product& p) {
  const Matrices& w = p.weights;
  const auto matrix = [&](Index row) -> Index { return p.ids ? p.ids[row] : 0; };
  std::vector<Index> order;
  for (Index row = 0; row < p.rows; ++row) {
    if (matrix(row) >= 0 && matrix(row) < w.count) {
      order.push_back(row);
    } else {  // another device's expert
      std::fill_n(p.out + row * w.outputs, w.outputs, 0.f);
    }
  }
  if (p.ids)
    std::sort(order.begin(), order.end(), [&](Index a, Index b) { return matrix(a) < matrix(b); });

  static thread_local Scratch scratch;
  const Index rows = order.size(), stride = Method::input_bytes(w),
              work = rows * w.outputs * w.inputs;
  char* inputs = scratch.of<char>(rows * stride);
  parallel((rows + 3) / 4, 8 * rows * w.inputs, [&](Index task) {
    for (Index i = 4 * task; i < std::min(4 * task + 4, rows); ++i) {
      Method::prepare(w, p.x + order[i] * w.inputs, inputs + i * stride);
    }
  });

  // Long runs of rows suit the memory, and enough of them let the threads finish together.
  std::vector<Block> blocks;
  for (Index at = 0, end = 0, left = work; at < rows; at = end) {
    while (end < rows && matrix(order[end]) == matrix(order[at])) ++end;
    const Index passes = (end - at + Method::kMostTokens - 1) / Method::kMostTokens;
    const Index most = round_up((end - at + passes - 1) / passes, 4),
                start = matrix(order[at]) * w.outputs;
    for (Index token = at; token < end; token += most) {
      const Index tokens = std::min(most, end - token);
      for (Index first = 0, size; first < w.outputs; first += size) {
        const Index share = left / (tokens * w.inputs * 3 * thread_count());
        size = std::min(round_up(share + 1, tokens > 4 ? 36 : 12), w.outputs - first);
        left -= size * tokens * w.inputs;
        blocks.push_back({start + first, start + first + size, tokens, inputs + token * stride,
                          &order[token], p.out, w.outputs, start});
      }
    }
  }
  parallel(blocks.size(), work, [&](Index task) { Method::run(w, blocks[task]); });
}

void matmul(const Product& product) {
#ifdef __AVX2__
  if (NibbleProduct::suits(product.weights)) return multiply<NibbleProduct>(product);
#endif
  multiply<FloatProduct>(product);
}
