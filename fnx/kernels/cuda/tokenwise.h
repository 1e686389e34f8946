// Interprets a translated function. A block has one part of one token, as `partition.py` cut it.
#pragma once

#include "ranks.h"

namespace fnx::cuda {

struct View {
  int32_t buffer, offset, row_stride, column_stride, part_stride;
};

struct Instruction {
  Op op;
  int32_t rows, columns, kept;
  View out, in[3];
};

struct Buffer {
  Floats array;
  Index token_stride;  // 0 for what all tokens share
};

// Buffer 0 is the block's scratch, in shared memory. Integers pass as the bits of floats.
struct Tokenwise : Kernel {
  static constexpr int kMostBuffers = 24;

  const int32_t* program;
  int length, parts, scratch_size;
  Buffer buffers[kMostBuffers];

  size_t shared_bytes() const {
    return length * sizeof(Instruction) + scratch_size * sizeof(float);
  }

  struct Operand {
    void* data;
    bool is_narrow;
    int row_stride, column_stride;

    FNX_DEVICE float& cell(int row, int column) const {
      return static_cast<float*>(data)[row * row_stride + column * column_stride];
    }

    FNX_DEVICE float operator()(int row, int column) const {
      if (!is_narrow) return cell(row, column);
      return low_bfloat16(static_cast<uint16_t*>(data)[row * row_stride + column * column_stride]);
    }
  };

  FNX_DEVICE void operator()(Block block) const {
    int32_t* words = &block.as<int32_t>();
    const int word_count = length * sizeof(Instruction) / sizeof(int32_t);
    for (int i = thread(); i < word_count; i += kThreads) words[i] = program[i];
    const Index token = blockIdx.x / parts;
    const int part = blockIdx.x % parts;
    const auto operand = [&](const View& view) -> Operand {
      const Buffer& buffer = buffers[view.buffer];
      const bool is_narrow = buffer.array.type == Float::kBF16;
      const void* data = view.buffer ? buffer.array.data : words + word_count;
      const Index first = token * buffer.token_stride + view.offset + part * view.part_stride;
      char* start = static_cast<char*>(const_cast<void*>(data)) + first * (is_narrow ? 2 : 4);
      return {start, is_narrow, view.row_stride, view.column_stride};
    };
    for (int i = 0; i < length; ++i) {
      __syncthreads();
      const Instruction& step = (&block.as<Instruction>())[i];
      const Operand out = operand(step.out), a = operand(step.in[0]);
      if (step.op == Op::kTopK) {
        if (!warp()) top_k(step, out, a);
      } else if (step.op >= Op::kSum) {
        for (int row = warp(); row < step.rows; row += kWarps) reduce(step, out, a, row);
      } else {
        for (int k = thread(); k < step.rows * step.columns; k += kThreads) {
          const int row = k / step.columns, column = k % step.columns;
          const auto input = [&](int n) { return operand(step.in[n])(row, column); };
          out.cell(row, column) = apply(step.op, a(row, column), input);
        }
      }
    }
  }

  // input(n) reads the later inputs, which not every op has.
  template <class Input>
  static FNX_DEVICE float apply(Op op, float a, const Input& input) {
    // clang-format off
    switch (op) {
      case Op::kCopy: return a;
      case Op::kFromInteger: return int32_t(__float_as_uint(a));
      case Op::kNegate: return -a;
      case Op::kAbs: return fabsf(a);
      case Op::kSign: return a > 0 ? 1 : a < 0 ? -1 : a;
      case Op::kSqrt: return sqrtf(a);
      case Op::kRsqrt: return 1 / sqrtf(a);
      case Op::kExp: return expf(a);
      case Op::kLogistic: return sigmoid(a);
      case Op::kLog1p: return log1pf(a);
      case Op::kSin: return sinf(a);
      case Op::kCos: return cosf(a);
      default: break;
    }
    const float b = input(1);
    switch (op) {
      case Op::kAdd: return a + b;
      case Op::kSubtract: return a - b;
      case Op::kMultiply: return a * b;
      case Op::kDivide: return a / b;
      case Op::kMax: return larger(a, b);
      case Op::kMin: return -larger(-a, -b);
      case Op::kEqual: return a == b;
      case Op::kUnequal: return a != b;
      case Op::kLess: return a < b;
      case Op::kAtMost: return a <= b;
      default: return a != 0 ? input(2) : b;
    }
    // clang-format on
  }

  static FNX_DEVICE void reduce(const Instruction& step, Operand out, Operand in, int row) {
    const bool is_sum = step.op == Op::kSum;
    const auto join = [&](float a, float b) { return is_sum ? a + b : larger(a, b); };
    float own = is_sum ? 0 : -INFINITY;
    for (int column = lane(); column < step.columns; column += kLanes)
      own = join(own, in(row, column));
    own = over_lanes(own, join);
    if (!lane()) out.cell(row, 0) = own;
  }

  static FNX_DEVICE void top_k(const Instruction& step, Operand out, Operand in) {
    Rank previous = 0;
    for (int i = 0; i < step.kept; ++i) {
      Rank best = 0;
      for (int column = lane(); column < step.columns; column += kLanes) {
        const Rank rank = rank_of(in(0, column), column);
        if (!i || rank < previous) best = Largest{}(best, rank);
      }
      previous = over_lanes(best, Largest{});
      if (lane()) continue;
      out.cell(0, i) = score_of(previous);
      out.cell(0, step.kept + i) = __uint_as_float(id_of(previous));
    }
  }
};

}  // namespace fnx::cuda
