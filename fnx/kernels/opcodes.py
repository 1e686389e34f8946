"""The instructions of a token's program. `spec/tokenwise.h` defines each, under the same name."""

HEADER = "opcodes.h"
# These have one formula for any number of lanes.
LANEWISE = (
  *("copy", "select", "add", "subtract", "multiply", "divide", "fused", "max", "min"),
  *("negate", "abs", "sign", "nearest", "floor", "equal", "unequal", "less", "at_most"),
  *("sqrt", "exp", "sigmoid", "log", "log1p", "tanh", "erf", "erfc"),
  *("from_integer", "to_integer", "ordered", "integer_equal", "integer_less"),
  *("integer_add", "integer_subtract", "integer_multiply"),
  *("and", "or", "xor", "shift_left", "shift_right", "shift_right_signed"),
)
ELEMENTWISE = (*LANEWISE, "sin", "cos", "power", "integer_divide", "unsigned_divide")
REDUCTIONS = ("dot", "largest", "integer_sum", "integer_largest")  # along each row
OPS = (*ELEMENTWISE, *REDUCTIONS, "best", "take")


def header() -> str:
  members = ", ".join("k" + "".join(map(str.capitalize, name.split("_"))) for name in OPS)
  names = ", ".join(f'"{name}"' for name in OPS)
  lines = [
    "#pragma once",
    "namespace fnx {",
    f"enum class Op : int32_t {{ {members} }};",
    f"constexpr int kLanewiseOps = {len(LANEWISE)}, kElementwiseOps = {len(ELEMENTWISE)};",
    f"#define FNX_OP_NAMES {names}",
    "}",
  ]
  return "\n".join(lines) + "\n"
