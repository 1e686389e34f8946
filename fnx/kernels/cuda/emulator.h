// The part of CUDA that the kernels use, for the CPU. Each thread of a block is a fibre.
//
// A thread runs until it has to wait, and a warp until all of it waits for the block. So what a
// missing barrier would have ordered happens in the wrong order, either forwards or in reverse.
#pragma once

#include <algorithm>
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
uint64_t exchange(uint64_t own, unsigned from_lane);

template <class To, class From>
To bits_as(From from) {
  To to = {};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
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
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct __nv_bfloat16 { uint16_t x; };
struct __nv_bfloat162_raw { uint16_t x, y; };
// clang-format on

inline void __syncthreads() { emulator::wait_for_block(false); }
inline bool __syncthreads_or(bool vote) { return emulator::wait_for_block(vote); }
inline void __syncwarp() { emulator::wait_for_warp(); }
inline void __threadfence() {}

template <class Value>
Value __shfl_xor_sync(unsigned, Value own, int mask) {
  const unsigned from = threadIdx.x % 32 ^ mask;
  return emulator::bits_as<Value>(emulator::exchange(emulator::bits_as<uint64_t>(own), from));
}

inline uint64_t __shfl_up_sync(unsigned, uint64_t own, unsigned apart) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::exchange(own, lane < apart ? lane : lane - apart);
}

template <class Value>
Value __ldcg(const Value* address) {
  return *address;
}

inline unsigned atomicAdd(unsigned* sum, unsigned more) { return (*sum += more) - more; }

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

// Only the 16 x 16 x 16 product in bfloat16. A lane has half of one row of the sums, and loads for
// itself all that those need. As on a card, these calls are no barriers for memory.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_col_major };

template <class Use, int M, int N, int K, class Item, class Layout = void>
struct fragment;

template <>
struct fragment<matrix_a, 16, 16, 16, __nv_bfloat16, row_major> {
  float row[16];
};

template <>
struct fragment<matrix_b, 16, 16, 16, __nv_bfloat16, col_major> {
  float columns[16][8];
};

template <>
struct fragment<accumulator, 16, 16, 16, float> {
  static constexpr int num_elements = 8;
  float x[num_elements];
};

using A = fragment<matrix_a, 16, 16, 16, __nv_bfloat16, row_major>;
using B = fragment<matrix_b, 16, 16, 16, __nv_bfloat16, col_major>;
using C = fragment<accumulator, 16, 16, 16, float>;

inline unsigned own_row() { return threadIdx.x % 16; }
inline unsigned own_column(unsigned i) { return threadIdx.x % 32 / 16 * 8 + i; }
inline float widened(__nv_bfloat16 value) { return __uint_as_float(uint32_t(value.x) << 16); }

template <class Item>
void check_tile(const Item* tile, unsigned pitch) {
  if (reinterpret_cast<uintptr_t>(tile) % 32 || pitch * sizeof(Item) % 16)
    emulator::fail("a misaligned tile");
}

inline void fill_fragment(C& sums, float value) { std::fill_n(sums.x, C::num_elements, value); }

inline void load_matrix_sync(A& a, const __nv_bfloat16* tile, unsigned pitch) {
  check_tile(tile, pitch);
  for (int k = 0; k < 16; ++k) a.row[k] = widened(tile[own_row() * pitch + k]);
}

inline void load_matrix_sync(B& b, const __nv_bfloat16* tile, unsigned pitch) {
  check_tile(tile, pitch);
  for (int i = 0; i < 8; ++i)
    for (int k = 0; k < 16; ++k) b.columns[k][i] = widened(tile[own_column(i) * pitch + k]);
}

// A card adds the products in an order of its own, so its bits differ from these.
inline void mma_sync(C& out, const A& a, const B& b, const C& in) {
  float sums[8] = {};
  for (int k = 0; k < 16; ++k)
    for (int i = 0; i < 8; ++i) sums[i] += a.row[k] * b.columns[k][i];
  for (int i = 0; i < 8; ++i) out.x[i] = in.x[i] + sums[i];
}

inline void store_matrix_sync(float* tile, const C& sums, unsigned pitch, layout_t) {
  check_tile(tile, pitch);
  for (int i = 0; i < 8; ++i) tile[own_column(i) * pitch + own_row()] = sums.x[i];
}

}  // namespace nvcuda::wmma
