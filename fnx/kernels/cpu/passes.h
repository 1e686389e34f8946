// Sorting a product's rows by their matrix, and taking each matrix as it arrives.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels.h"
#include "scratch.h"

namespace fnx {

// A row that begins with NaN gives NaN whatever the weights, so none are read for it. That is how a
// round leaves out the drafts that it does not verify.
inline bool is_blank(const float* x) { return std::isnan(*x); }

// Tokens that go through one matrix together.
struct Pass {
  Index matrix, tokens;
  const Index* origins;
};

// Calls run(passes) for each group of matrices that is in memory, while the others arrive. The
// rows of x are `inputs` long, and the result's `width`.
template <class Run>
void for_each_arrival(const Product& p, Index inputs, Index width, Index most_tokens,
                      const Run& run) {
  const auto matrix_of = [&](Index row) -> Index { return p.ids ? p.ids[row] : 0; };
  std::vector<Index> order;
  for (Index row = 0; row < p.rows; ++row) {
    if (matrix_of(row) < 0 || matrix_of(row) >= p.form.count) {  // another device's expert
      std::fill_n(p.out + row * width, width, 0.f);
    } else if (is_blank(p.x + row / p.uses * inputs)) {
      std::fill_n(p.out + row * width, width, NAN);
    } else {
      order.push_back(row);
    }
  }
  const auto is_before = [&](Index a, Index b) { return matrix_of(a) < matrix_of(b); };
  if (p.ids) std::sort(order.begin(), order.end(), is_before);
  std::vector<Index> awaited;
  for (Index row : order) {
    if (awaited.empty() || awaited.back() != matrix_of(row)) awaited.push_back(matrix_of(row));
  }

  for (p.source.request(awaited); !awaited.empty();) {
    std::vector<Pass> passes;
    for (Index matrix : p.source.arrived(awaited)) {
      const auto rows_before = [&](Index bound) {
        return std::partition_point(order.begin(), order.end(),
                                    [&](Index row) { return matrix_of(row) < bound; }) -
               order.begin();
      };
      const Index first = rows_before(matrix), stop = rows_before(matrix + 1);
      const Index count = (stop - first + most_tokens - 1) / most_tokens;
      const Index most = round_up((stop - first + count - 1) / count, 4);
      for (Index at = first; at < stop; at += most)
        passes.push_back({matrix, std::min(most, stop - at), &order[at]});
    }
    run(passes);
  }
}

}  // namespace fnx
