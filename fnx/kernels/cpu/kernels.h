// What the kernels take. `kernels.cc` is compiled once for each instruction set, and all of them
// give the bits that `spec/` defines.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "../host/source.h"
#include "../spec/attention.h"
#include "../spec/draw.h"
#include "opcodes.h"

namespace fnx {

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

// x is [rows, inputs], and the weights [outputs, inputs]. If they are bfloat16, x is rounded too.
struct BiasedProduct {
  Index rows, inputs, outputs;
  const float* x;
  Float type;
  const void* weights;
  const float* bias;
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

  // Where one key head's visible keys or values begin. None lies outside the cache.
  struct Keys : spec::Visible {
    Index last, first, stride;

    Keys(const Attention& a, Index token, Index key_head)
        : Visible(a.blocks + token * a.budget, a.block, a.budget, std::max(a.positions[token], 0)),
          last(std::clamp<Index>(a.positions[token], 0, a.capacity - 1)),
          first((token / a.tokens * a.capacity * a.key_heads + key_head) * a.width),
          stride(a.key_heads * a.width) {}

    Index place(Index n) const { return first + std::clamp<Index>(slot(n), 0, last) * stride; }
  };
};

// Inputs are [heads, patches, width], and the output [patches, heads, width]. Only the first
// `count` keys are read.
struct DenseAttention {
  Index heads, patches, width, count;
  const float *queries, *keys, *values;
  float* out;
  bool may_round;  // AMX then rounds the inputs of its products to bfloat16
};

// Pooled keys are [batch, blocks, width], queries [batch, tokens, heads, width].
struct Selection {
  Index batch, tokens, heads, width, blocks, block, budget;
  const float* queries;
  Float type;
  const void* pooled;
  const int32_t* positions;
  int32_t* out;

  Index place(Index token, Index number) const {
    return (token / tokens * blocks + number) * width;
  }
};

// x is [tokens, count, width].
struct Streams {
  Index tokens, count, width;
  const float* x;
  float* out;
};

// x is [batch, tokens, channels], which follows `window` [batch, (width - 1) * dilation, channels].
struct Convolution {
  Index batch, tokens, channels, width, dilation;
  const float *x, *window, *taps;  // the taps are [width, channels]
  float* out;

  // The channels that meet a tap.
  const float* input(Index token, Index tap) const {
    const Index held = (width - 1) * dilation, back = held - tap * dilation, t = token % tokens;
    return t >= back ? x + (token - back) * channels
                     : window + ((token / tokens + 1) * held + t - back) * channels;
  }
};

// The logits are [tokens, size], and the ids and their log-probabilities [tokens, count].
struct Scoring {
  Index tokens, size, count;
  const float* logits;
  const int32_t* ids;
  float* out;
};

// `fnx/translation/instructions.py` explains these.
struct View {
  int32_t buffer, offset, row_stride, column_stride;
};

struct Instruction {
  Op op;
  int32_t rows, columns, size;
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
  void (*transposed_matmul)(const Product&);
  void (*biased_product)(const BiasedProduct&);
  void (*delta_rule)(const Delta&, const float* queries, const float* values, const float* betas,
                     float* outputs, float* deltas);
  void (*advance_memory)(const Delta&, const float* deltas, const int32_t* starts,
                         const int32_t* stops, float* advanced);
  void (*attention)(const Attention&);
  void (*dense_attention)(const DenseAttention&);
  void (*select_blocks)(const Selection&);
  void (*rms_norm)(const Streams&, const float* offsets, float epsilon);
  void (*gated_mean)(const Streams&, const float* gates);
  void (*causal_conv)(const Convolution&);
  void (*tokenwise)(const Tokenwise&);
  void (*draw)(const spec::Draws&, Index batch);
  void (*log_probabilities)(const Scoring&);
};

// The functions of those names that are in scope.
#define FNX_KERNELS(V)                                                                         \
  {                                                                                            \
    matmul, transposed_matmul, biased_product, delta_rule, advance_memory, attention,          \
        dense_attention, select_blocks, rms_norm, gated_mean, causal_conv, tokenwise, draw<V>, \
        log_probabilities<V>                                                                   \
  }

// Null if this processor or this build lacks the instruction set.
const Kernels* find_kernels(std::string_view isa);
// A line for each op and format: its name, a tab, and the hash of its results on fixed inputs.
std::string hashes_of(const Kernels&);

// Runs tasks 0 to count - 1. `work` is their total in multiply-adds; a little is not shared out.
void parallel(Index count, Index work, const std::function<void(Index)>& task);
int thread_count();

}  // namespace fnx
