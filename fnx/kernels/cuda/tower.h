// The vision tower's product and attention.
#pragma once

#include "../spec/product.h"
#include "softmax.h"

namespace fnx::cuda {

// As `spec::biased_product`. A block has 64 rows by 64 outputs, and a thread 4 by 4.
struct BiasedProduct : Kernel {
  const float* x;
  Floats weights;
  const float* bias;
  float* out;
  int rows, inputs, outputs;
  FNX_FIELDS(x, weights, bias, out, rows, inputs, outputs)

  static constexpr int kSide = 64, kColumns = 32;

  struct alignas(16) Four {
    float each[4];
  };
  using Columns = Four[kColumns][kSide / 4];
  struct Shared {
    Columns x, weights;
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    const int first_row = block.number / pieces(outputs, kSide) * kSide;
    const int first_output = block.number % pieces(outputs, kSide) * kSide;
    const int down = thread() / 16, across = thread() % 16;
    const auto output_of = [&](int i) { return first_output + 4 * across + i % 4; };
    float totals[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) totals[i] = bias[min(output_of(i), outputs - 1)];
    for (int start = 0; start < inputs; start += spec::kProductRun) {
      float chains[16] = {};
      for (int first = start; first < min(start + spec::kProductRun, inputs); first += kColumns) {
        __syncthreads();
        stage({x, Float::kF32}, first_row, rows, first, shared.x);
        stage(weights, first_output, outputs, first, shared.weights);
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < min(kColumns, inputs - first); ++k) {
          const Four a = shared.x[k][down], b = shared.weights[k][across];
#pragma unroll
          for (int i = 0; i < 16; ++i)
            chains[i] = spec::fused(b.each[i % 4], a.each[i / 4], chains[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) totals[i] += chains[i];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Index row = first_row + 4 * down + i / 4;
      if (row < rows && output_of(i) < outputs) out[row * outputs + output_of(i)] = totals[i];
    }
  }

  FNX_DEVICE void stage(Floats array, int first, int count, int first_column,
                        Columns& staged) const {
    const int line = thread() % kSide, column = thread() / kSide * 8;
    float values[8];
    array.load_8(min(first + line, count - 1), inputs, first_column + column, values);
#pragma unroll
    for (int k = 0; k < 8; ++k)
      staged[column + k][line / 4].each[line % 4] =
          rounded_if(weights.type == Float::kBF16, values[k]);
  }
};

// Arrays are [heads, patches, width], and the output [patches, heads, width]. A block has `groups`
// of four queries. A thread has one key of a group for the scores, and then one channel of a group.
struct DenseAttention : Kernel {
  const float *queries, *keys, *values;
  const int32_t* count;
  float* out;
  int heads, patches, width, groups;
  float scale;
  FNX_FIELDS(queries, keys, values, count, out, heads, patches, width, groups, scale)

  struct Shared {
    Split splits[kThreads / kKeys];
    Split::Key queries[kThreads];  // [group, channel]
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    const int tiles = pieces(patches, groups * kQueries), head = block.number / tiles;
    const int group = thread() / width, channel = thread() % width;
    const int first_query = (block.number % tiles * groups + group) * kQueries;
    const Index first_patch = Index(head) * patches;
    const int real = min(*count, patches);
    for (int query = 0; query < kQueries && group < groups; ++query) {
      const Index row = first_patch + min(first_query + query, patches - 1);
      shared.queries[thread()].by_query[query] = queries[row * width + channel] * scale;
    }
    Softmax merged[kQueries];
    for (int first = 0; first < real; first += kKeys) {
      const int size = min(kKeys, real - first);
      __syncthreads();
      if (const int own = thread() / kKeys, key = thread() % kKeys; own < groups && key < size)
        shared.splits[own].keys[key] =
            scores(shared.queries + own * width, first_patch + first + key);
      __syncthreads();
      for (int i = warp(); i < groups * kQueries; i += kWarps)
        shared.splits[i / kQueries].weigh(i % kQueries, size);
      __syncthreads();
      if (group >= groups) continue;
      Softmax own[kQueries];
      const auto value = [&](int n) { return values[(first_patch + first + n) * width + channel]; };
      shared.splits[group].sum(size, value, own);
#pragma unroll
      for (int query = 0; query < kQueries; ++query) merged[query].merge(own[query]);
    }
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const Index patch = first_query + query;
      if (group < groups && patch < patches)
        out[(patch * heads + head) * width + channel] = merged[query].total / merged[query].mass;
    }
  }

  // As `spec::dense_score`, but for the sign of a zero, which no weight shows.
  FNX_DEVICE Split::Key scores(const Split::Key* staged, Index row) const {
    Split::Key chains = {};
    for (int first = 0; first < width; first += 8) {
      float key[8];
      Floats{keys, Float::kF32}.load_8(row, width, first, key);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const Split::Key channel = staged[min(first + k, width - 1)];
#pragma unroll
        for (int i = 0; i < kQueries; ++i)
          chains.by_query[i] = spec::fused(channel.by_query[i], key[k], chains.by_query[i]);
      }
    }
    return chains;
  }
};

}  // namespace fnx::cuda
