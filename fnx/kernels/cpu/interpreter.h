// Running a token's program a cell at a time.
#pragma once

#include "kernels.h"

namespace fnx {

struct Operand {
  float* data;
  Index row_stride, column_stride;

  float* row(Index r) const { return data + r * row_stride; }
};

using Execute = void (*)(const Instruction&, Operand out, const Operand* in);

// Any instruction, as `spec/tokenwise.h` defines it.
void execute_plainly(const Instruction&, Operand out, const Operand* in);

// Each token runs the whole program, with a scratch of its own.
void interpret(const Tokenwise&, Execute);

}  // namespace fnx
