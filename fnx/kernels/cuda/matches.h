// Dot products of cached keys with queries, for attention and for block scores.
#pragma once

#include "../spec/sums.h"
#include "device.h"

namespace fnx::cuda {

// Of a query in shared memory. It keeps neighbouring ones in different banks.
FNX_ANYWHERE int query_pitch(int width) { return pieces(width, spec::kChains) * spec::kChains + 4; }

// Copies `count` queries to shared memory, with zeros past their ends.
FNX_DEVICE void stage_queries(const float* queries, int count, int width, float* staged) {
  const int pitch = query_pitch(width);
  for (int i = thread(); i < count * pitch; i += kThreads)
    staged[i] = i % pitch < width ? queries[i / pitch * width + i % pitch] : 0;
}

// The `spec::interleaved_sum` of a staged query and one row of the keys, in one thread.
FNX_DEVICE float match(const float* staged, Floats keys, Index row, int width) {
  float chains[spec::kChains] = {};
  for (int column = 0; column < width; column += spec::kChains) {
#pragma unroll
    for (int first = 0; first < spec::kChains; first += 8) {
      float query[8], key[8];
      load_8(staged + column + first, query);
      keys.load_8(row, width, column + first, key);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        chains[first + i] = spec::fused(query[i], key[i], chains[first + i]);
    }
  }
  return spec::folded<spec::kChains>(chains);
}

}  // namespace fnx::cuda
