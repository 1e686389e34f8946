// What the kernels take. `kernels.cc` is compiled once for each instruction set.
//
// Every output is summed in one order, which depends on the instruction set and on the weights'
// shape and format. It never depends on the number of rows or of threads.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

namespace fnx {

using Index = int64_t;

// `forms.py` lists the members of these three in the same order.
enum class Float : Index { kF32, kBF16, kF16, kFP8, kE8M0 };
enum class Levels : Index { kUnsigned, kCentred, kFP8, kFP4, kIQ4 };  // what a code stands for
// clang-format off
enum class Encoding : Index {
  kPlain, kPacked,  // floats; or codes with the lowest bits first, and scales apart
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS
};
// clang-format on

// How each matrix [outputs, inputs] of a stack is stored.
struct Form {
  Index count, outputs, inputs, row_bytes;
  Encoding encoding;
  Float type;           // of plain values, or else of packed codes' scales and biases
  Index rounds_inputs;  // false only for float32
  Index bits, group;    // this and the rest are for packed codes
  Levels levels;
  Index rows_per_scale, groups_per_scale;  // 1, but for the blocks of a mapped FP8 matrix
  Index parts;  // of equal size, into which a mapped matrix's rows are cut

  Index float_bytes() const { return type == Float::kF32 ? 4 : type >= Float::kFP8 ? 1 : 2; }
  Index scale_bytes() const {
    return encoding == Encoding::kPacked ? inputs / group * float_bytes() : 0;
  }
};

// Consecutive rows. What a format lacks is null.
struct Part {
  const uint8_t *data, *scales, *biases;
  const float* row_scales;
  float row_scale;  // of all rows, where they have none of their own

  float scale_of(Index row) const { return row_scales ? row_scales[row] : row_scale; }
};

// Where a stack's matrices are: in memory already, or on their way from a disk.
struct Source {
  virtual Part part(Index matrix, Index number) const = 0;
  virtual void request(const std::vector<Index>& /*matrices, in order*/) {}
  // Waits until one of these has arrived, and takes out all that have.
  virtual std::vector<Index> arrived(std::vector<Index>& matrices) {
    return std::exchange(matrices, {});
  }

 protected:
  ~Source() = default;
};

struct Resident final : Source {
  Resident(const Form& form, const Part& whole) : form(form), whole(whole) {}

  Part part(Index matrix, Index) const override {
    const Index row = matrix * form.outputs;
    const auto at = [&](auto* start, Index step) { return start ? start + row * step : nullptr; };
    return {at(whole.data, form.row_bytes), at(whole.scales, form.scale_bytes()),
            at(whole.biases, form.scale_bytes()), at(whole.row_scales, 1), whole.row_scale};
  }

  const Form form;
  const Part whole;
};

// Output row i is row i / uses of x, through matrix ids[i], or through the first if there are no
// ids.
struct Product {
  Form form;
  Source& source;
  Index rows, uses;
  const float* x;
  const int32_t* ids;
  float* out;
};

// Arrays are [batch, tokens, heads, ...], and memories [batch, heads, key_width, value_width].
struct Delta {
  Index batch, tokens, heads, key_width, value_width;
  const float *memory, *keys, *log_decays;
};

// Caches are [batch, capacity, key_heads, width], and queries [batch, tokens, heads, width].
struct Attention {
  Index batch, tokens, heads, key_heads, width, capacity, block, budget;
  const float* queries;
  Float type;
  const void *keys, *values;
  const int32_t *blocks, *positions;
  float* out;
};

// Pooled keys are [batch, blocks, width], queries [batch, tokens, heads, width].
struct Selection {
  Index batch, tokens, heads, width, blocks, block, budget;
  const float* queries;
  Float type;
  const void* pooled;
  const int32_t* positions;
  int32_t* out;
};

// x is [tokens, count, width].
struct Streams {
  Index tokens, count, width;
  const float* x;
  float* out;
};

// Arithmetic on one token's arrays, which `translation.py` makes from a Python function.
// clang-format off
enum class Op : int32_t {
  kCopy, kFromInteger, kAdd, kSubtract, kMultiply, kDivide, kMax, kMin, kNegate, kAbs, kSign,
  kEqual, kUnequal, kLess, kAtMost, kSelect, kSqrt, kRsqrt, kExp, kLogistic, kLog1p, kSin, kCos,
  kSum, kLargest, kTopK
};
// clang-format on

struct View {
  int32_t buffer, offset, row_stride, column_stride;  // the last is 0 or 1
};

struct Instruction {
  Op op;
  int32_t rows, columns, kept;  // `kept` is the k of a top-k
  View out, in[3];
};

struct Buffer {
  float* data;
  Index token_stride;  // 0 for what all tokens share
};

// Buffer 0 is each thread's scratch, so its data is left null.
struct Tokenwise {
  Index tokens, scratch_size, length;
  const Instruction* instructions;
  std::vector<Buffer> buffers;
};

struct Kernels {
  void (*matmul)(const Product&);
  void (*delta_rule)(const Delta&, const float* queries, const float* values, const float* betas,
                     float* outputs, float* deltas);
  void (*advance_memory)(const Delta&, const float* deltas, const int32_t* starts,
                         const int32_t* stops, float* advanced);
  void (*attention)(const Attention&);
  void (*select_blocks)(const Selection&);
  void (*rms_norm)(const Streams&, const float* offsets, float epsilon);
  void (*gated_mean)(const Streams&, const float* gates);
  void (*tokenwise)(const Tokenwise&);
};

// Null if this processor or this build lacks the instruction set.
const Kernels* find_kernels(std::string_view isa);
// The first op in which these kernels part from the portable ones, or null.
const char* first_disagreement(const Kernels&);

// Runs tasks 0 to count - 1. `work` is their total in multiply-adds; a little is not shared out.
void parallel(Index count, Index work, const std::function<void(Index)>& task);
int thread_count();

}  // namespace fnx
