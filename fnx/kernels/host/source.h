// What a product needs of a stack of matrices, wherever it lies.
#pragma once

#include <utility>
#include <vector>

#include "../formats/form.h"

namespace fnx {

// Where a stack's matrices are: in memory already, or on their way from a disk.
struct Source {
  virtual MatrixRows part(Index matrix, Index number) const = 0;
  virtual void request(const std::vector<Index>& /*matrices, in order*/) {}
  // Waits until one of these has arrived, and takes out all that have.
  virtual std::vector<Index> arrived(std::vector<Index>& matrices) {
    return std::exchange(matrices, {});
  }

 protected:
  ~Source() = default;
};

struct Resident final : Source {
  Resident(const Form& form, const MatrixRows& whole) : form(form), whole(whole) {}

  MatrixRows part(Index matrix, Index) const override {
    const Index row = matrix * form.outputs;
    const auto at = [&](auto* start, Index step) { return start ? start + row * step : nullptr; };
    return {at(whole.data, form.row_bytes), at(whole.scales, form.scale_bytes()),
            at(whole.biases, form.scale_bytes()), at(whole.row_scales, 1), whole.row_scale};
  }

  const Form form;
  const MatrixRows whole;
};

}  // namespace fnx
