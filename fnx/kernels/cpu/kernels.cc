// All the kernels, for the instruction set that FNX_ISA names. They only schedule `spec/`.
#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <vector>

#include "../host/rows.h"
#include "../spec/delta.h"
#include "../spec/product.h"
#include "../spec/selection.h"
#include "../spec/streams.h"
#include "../spec/tokenwise.h"
#include "draw.h"
#include "interpreter.h"
#include "intrinsics.h"
#include "passes.h"

namespace fnx {
namespace {  // each instruction set has copies of its own

// clang-format off
#include "vectors.h"
#include "dot_products.h"
#include "matmul.h"
#include "transposed.h"
#include "delta.h"
#include "attention.h"
#include "bands.h"
#include "biased_product.h"
#include "dense_attention.h"
#include "selection.h"
#include "streams.h"
#include "tokenwise.h"
// clang-format on

}  // namespace

extern const Kernels FNX_ISA = FNX_KERNELS(Vec);

}  // namespace fnx
