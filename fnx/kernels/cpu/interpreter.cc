#include "interpreter.h"

#include "../spec/tokenwise.h"
#include "ranking.h"
#include "scratch.h"

namespace fnx {

void execute_plainly(const Instruction& step, Operand out, const Operand* in) {
  for (Index r = 0; r < step.rows; ++r) {
    const spec::Strided a = {in[0].row(r), in[0].column_stride};
    const spec::Strided b = {in[1].row(r), in[1].column_stride};
    const spec::Strided c = {in[2].row(r), in[2].column_stride};
    float* const to = out.row(r);
    if (int(step.op) < kElementwiseOps) {
      for (Index k = 0; k < step.columns; ++k)
        to[k * out.column_stride] = spec::elementwise(step.op, a(k), b(k), c(k));
    } else if (step.op == Op::kTake) {
      for (Index k = 0; k < step.columns; ++k)
        to[k * out.column_stride] = in[1].data[std::clamp(spec::ints(a(k)), 0, step.size - 1)];
    } else if (step.op == Op::kBest) {
      Best best(step.size);
      for (int32_t k = 0; k < step.columns; ++k) best.offer(spec::rank_of(spec::ints(a(k)), k));
      best.write_ids(reinterpret_cast<int32_t*>(to));
    } else {
      *to = spec::reduced(step.op, step.columns, a, b);
    }
  }
}

void interpret(const Tokenwise& program, Execute execute) {
  const Instruction *begin = program.instructions, *end = begin + program.length;
  Index work = 0;
  for (const Instruction* step = begin; step < end; ++step) work += 2 * step->rows * step->columns;
  constexpr Index kTokensTogether = 2;
  const Index tasks = (program.tokens + kTokensTogether - 1) / kTokensTogether;
  parallel(tasks, program.tokens * work, [&](Index task) {
    static thread_local Scratch scratch;
    float* const own = scratch.of<float>(program.scratch_size);
    const Index first = task * kTokensTogether;
    for (Index token = first; token < std::min(first + kTokensTogether, program.tokens); ++token) {
      const auto operand = [&](const View& view) -> Operand {
        const Buffer& buffer = program.buffers[view.buffer];
        float* start = view.buffer ? buffer.data + token * buffer.token_stride : own;
        return {start + view.offset, view.row_stride, view.column_stride};
      };
      for (const Instruction* step = begin; step < end; ++step) {
        const Operand in[] = {operand(step->in[0]), operand(step->in[1]), operand(step->in[2])};
        execute(*step, operand(step->out), in);
      }
    }
  });
}

}  // namespace fnx
