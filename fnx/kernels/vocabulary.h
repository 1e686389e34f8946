// What all native code shares, on the host and on a card.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define FNX_INLINE __device__ __forceinline__
#define FNX_CONSTANT __device__ const
#else
#define FNX_INLINE [[gnu::always_inline]] inline
#define FNX_CONSTANT inline constexpr
#endif

// Unrolls the next loop, which has a few turns that are known when it is compiled.
#if defined(__CUDACC__) || defined(__clang__)
#define FNX_UNROLLED _Pragma("unroll")
#else
#define FNX_UNROLLED _Pragma("GCC unroll 32")
#endif

namespace fnx {

using Index = int64_t;

// Only on a card must the address be aligned.
template <class To>
FNX_INLINE To read(const void* at) {
#ifdef __CUDACC__
  return *static_cast<const To*>(at);
#else
  To value;
  std::memcpy(&value, at, sizeof value);
  return value;
#endif
}

}  // namespace fnx
