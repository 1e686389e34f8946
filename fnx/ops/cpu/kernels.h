// What the kernels take. `kernels.cc` is compiled once for each instruction set.
//
// Every output is summed in one order, which depends on the instruction set and on the weights'
// shape and format. It never depends on the number of rows or of threads.
#pragma once

#include <cstdint>
#include <functional>

namespace fnx {

using Index = int64_t;

enum class Float { kF32, kBF16, kF16, kFP8 };

// A stack of `count` matrices [outputs, inputs]: plain floats if `bits` is 0, and else codes.
struct Matrices {
  Index count, outputs, inputs, bits, group;
  const uint8_t* data;
  Float type;  // of plain values, or else of scales and biases
  const void *scales, *biases;
  const float* row_scales;
  const float* levels;  // what each code stands for
  bool has_integer_levels;
  bool rounds_inputs;  // false only for float32
};

// Row i of x goes through matrix ids[i], or through the first if there are no ids.
struct Product {
  Matrices weights;
  Index rows;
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
};

// Runs tasks 0 to count - 1. `work` is their total in multiply-adds; a little is not shared out.
void parallel(Index count, Index work, const std::function<void(Index)>& task);
int thread_count();

}  // namespace fnx
