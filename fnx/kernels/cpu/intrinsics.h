// The compiler's own header for the instruction set.
#pragma once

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
