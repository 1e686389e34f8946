// All the kernels, for the instruction set that FNX_ISA names.
#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <vector>
#if FNX_AVX2
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns of the undefined vectors in its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif FNX_NEON
#include <arm_neon.h>
#endif

namespace fnx {
namespace {  // each instruction set has copies of its own

// clang-format off
#include "vectors.h"
#include "matmul.h"
#include "transposed.h"
#include "delta.h"
#include "attention.h"
#include "dense_attention.h"
#include "selection.h"
#include "streams.h"
#include "tokenwise.h"
// clang-format on

}  // namespace

extern const Kernels FNX_ISA = {
    matmul,          transposed_matmul, delta_rule, advance_memory, attention,
    dense_attention, select_blocks,     rms_norm,   gated_mean,     tokenwise};

}  // namespace fnx
