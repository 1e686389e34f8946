// What every kernel uses. A kernel is a struct of arguments, which `launches.py` fills by name.
//
// The kernels only schedule the formulas of `spec/`, so they give the CPU's bits.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "../spec/elementary.h"
#include "fields.h"

#ifdef FNX_EMULATED
#include "emulator.h"
#define FNX_DEVICE inline
#else
#include <cuda_bf16.h>
#define FNX_DEVICE __device__ __forceinline__
#endif
#define FNX_ANYWHERE __host__ __device__ inline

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
  unsigned number;  // among its kernel's blocks, which in a `Sequence` is not its place in the grid
  unsigned first_counter;

  FNX_DEVICE Index item() const { return Index(number) * kThreads + threadIdx.x; }
  FNX_DEVICE unsigned* counter(unsigned i) const {
    return arrivals + (first_counter + i) % kCounters;
  }

  template <class Shared>
  FNX_DEVICE Shared& as() const {
    return *static_cast<Shared*>(shared);
  }

  template <class Item>
  FNX_DEVICE Item* array(size_t first_byte) const {
    return reinterpret_cast<Item*>(static_cast<char*>(shared) + first_byte);
  }

  // Whether this block is the last of `count` with its `group`, and so sees what they all wrote.
  FNX_DEVICE bool is_last(unsigned group, unsigned count) const {
    __threadfence();
    __syncthreads();
    const bool saw_all =
        __syncthreads_or(!threadIdx.x && atomicInc(counter(group), count - 1) == count - 1);
    __threadfence();
    return saw_all;
  }
};

FNX_DEVICE int thread() { return threadIdx.x; }
FNX_DEVICE int lane() { return threadIdx.x % kLanes; }
FNX_DEVICE int warp() { return threadIdx.x / kLanes; }
FNX_ANYWHERE int pieces(int count, int size) { return (count + size - 1) / size; }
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

// For a pointer that was itself read from memory, so that the compiler picks the quicker loads.
FNX_DEVICE void assume_global([[maybe_unused]] const void* address) {
#ifndef FNX_EMULATED
  __builtin_assume(__isGlobal(address));
#endif
}

FNX_DEVICE float low_bfloat16(uint32_t pair) { return __uint_as_float(pair << 16); }
FNX_DEVICE float high_bfloat16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

FNX_DEVICE uint32_t to_bfloat16s(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

FNX_DEVICE float rounded_if(bool is_bfloat16, float value) {
  return is_bfloat16 ? low_bfloat16(to_bfloat16s(value, 0)) : value;
}

// Sixteen signed bytes.
struct alignas(16) Quads {
  uint32_t words[4];

  FNX_DEVICE int32_t dot(Quads other) const {
    int32_t sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = __dp4a(int(words[i]), int(other.words[i]), sum);
    return sum;
  }
};

// The tensor cores' product of signed bytes, A [16, 16] by B [16, 8]. Lane 4 g + t gives bytes 4 t
// to 4 t + 3 of A's rows g and g + 8, and of B's column g. It gets those rows' columns 2 t and 2 t
// + 1.
FNX_DEVICE void multiply_bytes(uint32_t upper, uint32_t lower, uint32_t b, int32_t (&sums)[4]) {
#ifdef FNX_EMULATED
  const emulator::Offer* all = emulator::exchange({upper, lower, b});
  for (int i = 0; i < 4; ++i) {
    const emulator::Offer *row = all + lane() / 4 * 4, *column = all + (lane() % 4 * 2 + i % 2) * 4;
    sums[i] = 0;
    for (int t = 0; t < 4; ++t) sums[i] = __dp4a(row[t][i / 2], column[t][2], sums[i]);
  }
#else
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
      : "r"(upper), "r"(lower), "r"(b), "r"(0));
#endif
}

FNX_DEVICE void load_8(const float* aligned, float* out) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const float4 four = at<float4>(aligned + i);
    out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
  }
}

// An array of floats of any width.
struct Floats {
  const void* data;
  Float type;
  FNX_FIELDS(data, type)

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
      cuda::load_8(static_cast<const float*>(data) + first, out);
    }
  }
};

using spec::larger;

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
  // What a block may do while an earlier step of its `Sequence` still writes its inputs.
  FNX_DEVICE void prepare(Block) const {}
};

}  // namespace fnx::cuda
