// All the kernels, for the instruction set that FNX_ISA names.
#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <vector>

#include "../arithmetic.h"
#include "../host/rows.h"
#include "intrinsics.h"

namespace fnx {
namespace {  // each instruction set has copies of its own

// clang-format off
#include "vectors.h"
#include "matmul.h"
#include "transposed.h"
#include "delta.h"
#include "attention.h"
#include "bands.h"
#include "affine.h"
#include "dense_attention.h"
#include "selection.h"
#include "streams.h"
#include "tokenwise.h"
// clang-format on

}  // namespace

extern const Kernels FNX_ISA = {matmul,         transposed_matmul, affine,          delta_rule,
                                advance_memory, attention,         dense_attention, select_blocks,
                                rms_norm,       gated_mean,        causal_conv,     tokenwise};

}  // namespace fnx
