// Interprets a translated function. A block has one part of one token, as `partition.py` cut it.
#pragma once

#include "../spec/tokenwise.h"
#include "ranks.h"

namespace fnx::cuda {

struct View {
  int32_t buffer, offset, row_stride, column_stride, part_stride;
};

struct Instruction {
  Op op;
  int32_t rows, columns, size;
  View out, in[3];
};

struct Buffer {
  Floats array;
  Index token_stride;  // 0 for what all tokens share
  FNX_FIELDS(array, token_stride)
};

// Buffer 0 is the block's scratch, in shared memory. Integers pass as the bits of floats.
struct Tokenwise : Kernel {
  static constexpr int kMostBuffers = 24;

  const int32_t* program;
  int length, parts, scratch_size;
  Buffer buffers[kMostBuffers];
  FNX_FIELDS(program, length, parts, scratch_size, buffers)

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

    FNX_DEVICE float at(int place) const {
      return is_narrow ? low_bfloat16(static_cast<uint16_t*>(data)[place])
                       : static_cast<float*>(data)[place];
    }

    FNX_DEVICE float operator()(int row, int column) const {
      return at(row * row_stride + column * column_stride);
    }
  };

  FNX_DEVICE void operator()(Block block) const {
    int32_t* words = &block.as<int32_t>();
    const int word_count = length * sizeof(Instruction) / sizeof(int32_t);
    for (int i = thread(); i < word_count; i += kThreads) words[i] = program[i];
    const Index token = block.number / parts;
    const int part = block.number % parts;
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
      const Operand out = operand(step.out), a = operand(step.in[0]), b = operand(step.in[1]);
      if (step.op == Op::kBest) {
        for (int row = warp(); row < step.rows; row += kWarps) find_best(step, out, a, row);
      } else if (int(step.op) >= kElementwiseOps && step.op != Op::kTake) {
        for (int row = warp(); row < step.rows; row += kWarps) reduce(step, out, a, b, row);
      } else {
        for_each_cell(step, out, a, b, operand(step.in[2]));
      }
    }
  }

  static FNX_DEVICE void for_each_cell(const Instruction& step, Operand out, Operand a, Operand b,
                                       Operand c) {
    for (int k = thread(); k < step.rows * step.columns; k += kThreads) {
      const int row = k / step.columns, column = k % step.columns;
      out.cell(row, column) =
          step.op == Op::kTake
              ? b.at(clamp(spec::ints(a(row, column)), 0, step.size - 1))
              : spec::elementwise(step.op, a(row, column), b(row, column), c(row, column));
    }
  }

  // A lane has one chain. Each half of the warp does the same work.
  static FNX_DEVICE void reduce(const Instruction& step, Operand out, Operand a, Operand b,
                                int row) {
    const bool is_dot = step.op == Op::kDot;
    const int first = lane() % spec::kChains;
    const auto own = [&](Index k) { return a(row, first + k * spec::kChains); };
    const int count = pieces(step.columns - first, spec::kChains);
    float chain = is_dot ? 0 : spec::reduced(step.op, count, own, own);
    for (int k = first; is_dot && k < step.columns; k += spec::kChains)
      chain = spec::fused(a(row, k), b(row, k), chain);
    if (step.op == Op::kLargest && !count) chain = -INFINITY;
    chain = over_lanes<spec::kChains>(chain, [&](float one, float other) {
      const auto both = [&](Index k) { return k ? other : one; };
      return is_dot ? one + other + 0.f : spec::reduced(step.op, 2, both, both);
    });
    if (!lane()) out.cell(row, 0) = chain;
  }

  static FNX_DEVICE void find_best(const Instruction& step, Operand out, Operand keys, int row) {
    Rank previous = 0;
    for (int i = 0; i < step.size; ++i) {
      Rank best = 0;
      for (int column = lane(); column < step.columns; column += kLanes) {
        const Rank rank = rank_of(spec::ints(keys(row, column)), column);
        if (!i || rank < previous) best = Largest{}(best, rank);
      }
      previous = over_lanes(best, Largest{});
      if (!lane()) (&out.cell(row, 0))[i] = bits_as<float>(id_of(previous));
    }
  }
};

}  // namespace fnx::cuda
