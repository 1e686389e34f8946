// A row of any format as floats, in plain code that every processor runs.
#pragma once

#include "../formats/form.h"

namespace fnx {

// Each value is level * scale * row scale + bias, as NumPy computes it.
void decode_row(const Form& form, const Part& part, Index row, float* out);

}  // namespace fnx
