// All the kernels, for the instruction set that FNX_ISA names.
#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <vector>
#if FNX_AVX2
#include <immintrin.h>
#elif FNX_NEON
#include <arm_neon.h>
#endif

namespace fnx {
namespace {  // each instruction set has copies of its own

// clang-format off
#include "vectors.h"
#include "matmul.h"
#include "delta.h"
#include "attention.h"
#include "selection.h"
#include "streams.h"
#include "tokenwise.h"
// clang-format on

}  // namespace

extern const Kernels FNX_ISA = {matmul,        delta_rule, advance_memory, attention,
                                select_blocks, rms_norm,   gated_mean,     tokenwise};

}  // namespace fnx
