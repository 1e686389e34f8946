// A row of any format as floats or as levels, in plain code that every processor runs.
#pragma once

#include "../formats/form.h"
#include "../spec/product.h"

namespace fnx {

// Each value is `spec::dequantised`, as NumPy computes it.
void decode_row(const Form& form, const MatrixRows& part, Index row, float* out);

// 1 or 2, as `spec::integer_product` takes it. It is 0 if the form has no integer product.
int groups_with_one_scale(const Form& form);

void unpack_row(const Form& form, const MatrixRows& part, Index row, spec::WeightGroup* out);

}  // namespace fnx
