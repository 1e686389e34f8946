// The instructions of a token's program that vectors make faster.

// A row's values, or else the one that all its columns repeat, whose copies go to `spare`.
struct VectorRow {
  const float* next;
  Index step;

  FNX_INLINE VectorRow(Operand operand, Index r, float* spare)
      : next(operand.column_stride ? operand.row(r) : spare), step(operand.column_stride * kLanes) {
    store(spare, Vec(Words{} + read<uint32_t>(operand.row(r))));
  }

  FNX_INLINE Vec take(Index count = kLanes) {
    return load_some(std::exchange(next, next + step), count);
  }
};

template <Op kOp>
void run_lanewise(const Instruction& step, Operand out, const Operand* in) {
  const Index columns = step.columns;
  for (Index r = 0; r < step.rows; ++r) {
    float spare[3][kLanes];
    VectorRow a(in[0], r, spare[0]), b(in[1], r, spare[1]), c(in[2], r, spare[2]);
    float* const to = out.row(r);
    Index k = 0;
    for (; k + kLanes <= columns; k += kLanes)
      store(to + k, spec::lanewise(kOp, a.take(), b.take(), c.take()));
    if (const Index rest = columns - k)
      store_some(to + k, rest, spec::lanewise(kOp, a.take(rest), b.take(rest), c.take(rest)));
  }
}

template <int... kOps>
Execute lanewise_for(Op op, std::integer_sequence<int, kOps...>) {
  static constexpr Execute kAll[] = {run_lanewise<Op(kOps)>...};
  return kAll[int(op)];
}

inline void execute(const Instruction& step, Operand out, const Operand* in) {
  const bool is_in_rows =
      std::all_of(in, in + 3, [](Operand x) { return !(x.column_stride >> 1); });
  if (is_in_rows && int(step.op) < kLanewiseOps && out.column_stride == 1)
    return lanewise_for(step.op, std::make_integer_sequence<int, kLanewiseOps>{})(step, out, in);
  const bool is_dot = step.op == Op::kDot && is_in_rows;
  if (!is_dot && !(step.op == Op::kLargest && in[0].column_stride == 1))
    return execute_plainly(step, out, in);
  for (Index r = 0; r < step.rows; ++r) {
    float spare[2][kLanes];
    VectorRow a(in[0], r, spare[0]), b(in[1], r, spare[1]);
    const auto of_a = [&](Index, Index count) { return a.take(count); };
    const auto of_b = [&](Index, Index count) { return b.take(count); };
    *out.row(r) = is_dot ? interleaved_sum(step.columns, of_a, of_b)
                         : largest<Vec>(in[0].row(r), step.columns);
  }
}

void tokenwise(const Tokenwise& program) { interpret(program, execute); }
