// What every kernel uses. A kernel is a struct of arguments, which `launches.py` fills in order.
//
// Each output is summed in one order, which depends on the shapes of one token and of the weights.
// The number of tokens decides only which block does the work.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "../spec/elementary.h"

#ifdef FNX_EMULATED
#include "emulator.h"
#define FNX_DEVICE inline
#else
#include <cuda_bf16.h>
#include <mma.h>
#define FNX_DEVICE __device__ __forceinline__
#endif

namespace fnx::cuda {

constexpr int kLanes = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr unsigned kAllLanes = 0xffffffff;

// Blocks that share a result count their arrivals here. The last one sets the count back to zero,
// so no launch has to clear it. Each launch has its own range, since a graph may overlap them.
constexpr unsigned kCounters = 1 << 20;
static __device__ unsigned arrivals[kCounters];

struct Block {
  void* shared;
  unsigned first_counter;

  template <class Shared>
  FNX_DEVICE Shared& as() const {
    return *static_cast<Shared*>(shared);
  }

  // Whether this block is the last of `count` with its `group`, and so sees what they all wrote.
  FNX_DEVICE bool is_last(unsigned group, unsigned count) const {
    __threadfence();
    __syncthreads();
    unsigned* counter = arrivals + (first_counter + group) % kCounters;
    const bool saw_all =
        __syncthreads_or(!threadIdx.x && atomicInc(counter, count - 1) == count - 1);
    __threadfence();
    return saw_all;
  }
};

FNX_DEVICE int thread() { return threadIdx.x; }
FNX_DEVICE int lane() { return threadIdx.x % kLanes; }
FNX_DEVICE int warp() { return threadIdx.x / kLanes; }
FNX_DEVICE Index item() { return Index(blockIdx.x) * kThreads + threadIdx.x; }
FNX_DEVICE int pieces(int count, int size) { return (count + size - 1) / size; }
FNX_DEVICE int clamp(int x, int low, int high) { return max(low, min(x, high)); }

// The card faults on an address that is no multiple of the size, so the emulator does too.
template <class Item>
FNX_DEVICE Item& at(const void* address) {
#ifdef FNX_EMULATED
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Item)) emulator::fail("a misaligned access");
#endif
  return *static_cast<Item*>(const_cast<void*>(address));
}

FNX_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifndef FNX_EMULATED
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

FNX_DEVICE float low_bfloat16(uint32_t pair) { return __uint_as_float(pair << 16); }
FNX_DEVICE float high_bfloat16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

FNX_DEVICE uint32_t to_bfloat16s(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

// An array of floats of any width.
struct Floats {
  const void* data;
  Float type;

  FNX_DEVICE float operator[](Index i) const { return float_at(type, data, i); }

  // Eight columns of a row of `width`, with zeros past its end. `column` is a multiple of 8.
  FNX_DEVICE void load_8(Index row, int width, int column, float* out) const {
    const Index first = row * width + column;
    if (width % 8 || column >= width || type > Float::kBF16) {
#pragma unroll
      for (int i = 0; i < 8; ++i) out[i] = column + i < width ? (*this)[first + i] : 0;
    } else if (type == Float::kBF16) {
      const uint4 loaded = at<uint4>(static_cast<const uint16_t*>(data) + first);
      const uint32_t pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        out[i] = i % 2 ? high_bfloat16(pairs[i / 2]) : low_bfloat16(pairs[i / 2]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const float4 four = at<float4>(static_cast<const float*>(data) + first + i);
        out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
      }
    }
  }
};

using spec::larger;
using spec::sigmoid;

struct Sum {
  template <class Value>
  FNX_DEVICE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

struct Largest {
  FNX_DEVICE float operator()(float a, float b) const { return larger(a, b); }
  FNX_DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Over each run of `Width` lanes, all of which get the result. The whole warp must call it.
template <int Width = kLanes, class Value, class Join>
FNX_DEVICE Value over_lanes(Value own, Join join) {
#pragma unroll
  for (int apart = Width / 2; apart; apart /= 2)
    own = join(own, __shfl_xor_sync(kAllLanes, own, apart));
  return own;
}

// `each` is shared memory with room for a value from each warp.
template <class Value, class Join>
FNX_DEVICE Value over_block(Value own, Join join, Value* each) {
  own = over_lanes(own, join);
  if (!lane()) each[warp()] = own;
  __syncthreads();
  Value all = each[0];
  for (unsigned i = 1; i < blockDim.x / kLanes; ++i) all = join(all, each[i]);
  __syncthreads();
  return all;
}

struct Sums {
  uint64_t before, total;  // of the threads before this one, and of all
};

FNX_DEVICE Sums running_sum(uint64_t own, uint64_t* each) {
  uint64_t through = own;
#pragma unroll
  for (int apart = 1; apart < kLanes; apart *= 2) {
    const uint64_t earlier = __shfl_up_sync(kAllLanes, through, apart);
    if (lane() >= apart) through += earlier;
  }
  if (lane() == kLanes - 1) each[warp()] = through;
  __syncthreads();
  Sums sums = {through - own, 0};
  for (int i = 0; i < int(blockDim.x / kLanes); ++i) {
    sums.before += i < warp() ? each[i] : 0;
    sums.total += each[i];
  }
  __syncthreads();
  return sums;
}

// The defaults of a kernel.
struct Kernel {
  static constexpr int kBlockSize = kThreads;
  static constexpr int kResident = 2;  // blocks on a multiprocessor, which bounds the registers
  size_t shared_bytes() const { return 0; }
};

}  // namespace fnx::cuda
