// The part of CUDA that the kernels use, for the CPU. Each thread of a block is a fibre.
//
// A thread runs until it has to wait, and a warp until all of it waits for the block. So what a
// missing barrier would have ordered happens in the wrong order, either forwards or in reverse.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>

namespace emulator {

struct Place {
  unsigned x;
};

// Launches take turns, so these need not belong to a thread.
extern Place thread, block, block_size;

// Returns the first fault, or nothing. Shared memory starts as NaN in every block.
std::string run(unsigned blocks, unsigned threads, size_t shared_bytes,
                const std::function<void(void* shared)>& kernel);
[[noreturn]] void fail(const char* fault);
bool wait_for_block(bool vote);  // returns whether any thread voted
void wait_for_warp();

// The whole warp must call it. Returns what each lane has offered.
using Offer = std::array<uint32_t, 3>;
const Offer* exchange(Offer own);

template <class To, class From>
To bits_as(From from) {
  To to = {};
  std::memcpy(static_cast<void*>(&to), &from, std::min(sizeof to, sizeof from));
  return to;
}

template <class Value>
Value shuffle(Value own, unsigned from_lane) {
  return bits_as<Value>(exchange(bits_as<Offer>(own))[from_lane]);
}

}  // namespace emulator

#define __device__
#define __host__
#define threadIdx emulator::thread
#define blockIdx emulator::block
#define blockDim emulator::block_size

using std::max;
using std::min;

// clang-format off
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct __nv_bfloat162_raw { uint16_t x, y; };
// clang-format on

inline void __syncthreads() { emulator::wait_for_block(false); }
inline bool __syncthreads_or(bool vote) { return emulator::wait_for_block(vote); }
inline void __syncwarp() { emulator::wait_for_warp(); }
inline void __threadfence() {}
// Blocks run one after another, so what has not happened yet never will.
inline void __nanosleep(unsigned) { emulator::fail("a block waits for one that has not begun"); }

template <class Value>
Value __shfl_xor_sync(unsigned, Value own, int mask) {
  return emulator::shuffle(own, threadIdx.x % 32 ^ mask);
}

inline uint64_t __shfl_up_sync(unsigned, uint64_t own, unsigned apart) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::shuffle(own, lane < apart ? lane : lane - apart);
}

template <class Value>
Value __ldcg(const Value* address) {
  return *address;
}

template <class Count>
Count atomicAdd(Count* sum, Count more) {
  return (*sum += more) - more;
}

inline void atomicMax(unsigned* largest, unsigned value) { *largest = max(*largest, value); }

inline unsigned atomicInc(unsigned* count, unsigned highest) {
  const unsigned before = *count;
  *count = before >= highest ? 0 : before + 1;
  return before;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t chosen = 0;
  for (int i = 0; i < 4; ++i)
    chosen |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return chosen;
}

inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}

inline float __uint_as_float(uint32_t bits) { return emulator::bits_as<float>(bits); }
inline uint32_t __float_as_uint(float value) { return emulator::bits_as<uint32_t>(value); }

inline __nv_bfloat162_raw __floats2bfloat162_rn(float low, float high) {
  const auto nearest = [](float value) -> uint16_t {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return {nearest(low), nearest(high)};
}
