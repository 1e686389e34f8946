// Runs a translated function on each token in turn, so the number of tokens changes no bit.

struct Operand {
  float* data;
  Index row_stride;
  bool is_repeated;  // along a row

  float* row(Index r) const { return data + r * row_stride; }
};

// `change` takes a vector of each of the first `Count` operands.
template <int Count, class Change>
void for_each_vector(const Instruction& step, Operand out, const Operand* in,
                     const Change& change) {
  const Index columns = step.columns;
  for (Index r = 0; r < step.rows; ++r) {
    // A repeated value is read from a vector of its copies, so that one loop serves every case.
    float repeated[Count][kLanes];
    const float* from[Count];
    Index moves[Count];
    for (int i = 0; i < Count; ++i) {
      store(repeated[i], splat(*in[i].row(r)));
      from[i] = in[i].is_repeated ? repeated[i] : in[i].row(r);
      moves[i] = in[i].is_repeated ? 0 : kLanes;
    }
    float* const to = out.row(r);
    Vec vectors[Count];
    Index k = 0;
    for (; k + kLanes <= columns; k += kLanes) {
      for (int i = 0; i < Count; from[i] += moves[i], ++i) vectors[i] = load(from[i]);
      store(to + k, change(vectors));
    }
    if (k == columns) continue;
    for (int i = 0; i < Count; ++i) vectors[i] = load_some(from[i], columns - k);
    store_some(to + k, columns - k, change(vectors));
  }
}

template <class Change>
Vec for_each_lane(Vec x, const Change& change) {
  for (int i = 0; i < kLanes; ++i) x[i] = change(x[i]);
  return x;
}

// As in XLA, a NaN on either side gives NaN.
inline Vec larger(Vec a, Vec b) { return ((a > b) | (a != a)) ? a : b; }

inline float sum_of(const float* x, Index count) {
  Vec sums[4] = {};
  for (Index k = 0; k < count; k += kLanes) sums[k / kLanes % 4] += load_some(x + k, count - k);
  return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline float largest_of(const float* x, Index count) {
  float peak = x[0];
  for (Index k = 1; k < count; ++k) peak = x[k] > peak || x[k] != x[k] ? x[k] : peak;
  return peak;
}

// Writes the best values, and after them their indices as integers. Ties go to the earlier.
inline void top_k(const float* x, Index count, Index kept, float* out) {
  static thread_local std::vector<std::pair<int64_t, int32_t>> ranked;
  ranked.resize(count);
  for (int32_t k = 0; k < count; ++k) {
    const int32_t bits = read<int32_t>(x + k);
    ranked[k] = {-int64_t{bits < 0 ? bits ^ 0x7fffffff : bits}, k};  // a total order, NaN included
  }
  std::partial_sort(ranked.begin(), ranked.begin() + kept, ranked.end());
  for (Index i = 0; i < kept; ++i) {
    out[i] = x[ranked[i].second];
    std::memcpy(out + kept + i, &ranked[i].second, 4);
  }
}

inline void execute(const Instruction& step, Operand out, const Operand* in) {
  const auto unary = [&](auto change) {
    for_each_vector<1>(step, out, in, [&](const Vec* x) { return change(x[0]); });
  };
  const auto binary = [&](auto change) {
    for_each_vector<2>(step, out, in, [&](const Vec* x) { return change(x[0], x[1]); });
  };
  const auto scalar = [&](auto change) { unary([&](Vec x) { return for_each_lane(x, change); }); };
  const auto reduction = [&](auto reduce) {
    for (Index r = 0; r < step.rows; ++r) *out.row(r) = reduce(in[0].row(r), step.columns);
  };
  const auto truth = [](Ints mask) { return -to_floats(mask); };
  // clang-format off
  switch (step.op) {
    case Op::kCopy: return unary([](Vec x) { return x; });
    case Op::kFromInteger: return unary([](Vec x) { return to_floats(Ints(x)); });
    case Op::kAdd: return binary([](Vec a, Vec b) { return a + b; });
    case Op::kSubtract: return binary([](Vec a, Vec b) { return a - b; });
    case Op::kMultiply: return binary([](Vec a, Vec b) { return a * b; });
    case Op::kDivide: return binary([](Vec a, Vec b) { return a / b; });
    case Op::kMax: return binary([](Vec a, Vec b) { return larger(a, b); });
    case Op::kMin: return binary([](Vec a, Vec b) { return -larger(-a, -b); });
    case Op::kNegate: return unary([](Vec x) { return -x; });
    case Op::kAbs: return unary([](Vec x) { return Vec(Ints(x) & 0x7fffffff); });
    case Op::kSign: return unary([](Vec x) { return x > 0 ? splat(1) : x < 0 ? splat(-1) : x; });
    case Op::kEqual: return binary([&](Vec a, Vec b) { return truth(a == b); });
    case Op::kUnequal: return binary([&](Vec a, Vec b) { return truth(a != b); });
    case Op::kLess: return binary([&](Vec a, Vec b) { return truth(a < b); });
    case Op::kAtMost: return binary([&](Vec a, Vec b) { return truth(a <= b); });
    case Op::kSelect:
      return for_each_vector<3>(step, out, in,
                                [](const Vec* x) { return x[0] != 0 ? x[2] : x[1]; });
    case Op::kSqrt: return scalar([](float x) { return std::sqrt(x); });
    case Op::kRsqrt: return scalar([](float x) { return 1 / std::sqrt(x); });
    case Op::kExp: return unary([](Vec x) { return exponential(x); });
    case Op::kLogistic: return unary([](Vec x) { return sigmoid(x); });
    case Op::kLog1p: return scalar([](float x) { return std::log1p(x); });
    case Op::kSin: return scalar([](float x) { return std::sin(x); });
    case Op::kCos: return scalar([](float x) { return std::cos(x); });
    case Op::kSum: return reduction(sum_of);
    case Op::kLargest: return reduction(largest_of);
    case Op::kTopK: return top_k(in[0].data, step.columns, step.kept, out.data);
  }
  // clang-format on
}

void tokenwise(const Tokenwise& program) {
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
        return {start + view.offset, view.row_stride, !view.column_stride};
      };
      for (const Instruction* step = begin; step < end; ++step) {
        const Operand in[] = {operand(step->in[0]), operand(step->in[1]), operand(step->in[2])};
        execute(*step, operand(step->out), in);
      }
    }
  });
}
