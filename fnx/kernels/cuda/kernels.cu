// Launching the kernels. nvcc compiles this for a card, and a C++ compiler for the emulator.
#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "attention.h"
#include "delta.h"
#include "float_products.h"
#include "integer_products.h"
#include "launch.h"
#include "sampling.h"
#include "selection.h"
#include "streams.h"
#include "tokenwise.h"
#include "tower.h"

namespace fnx::cuda {

constexpr size_t kMostSharedBytes = 48 * 1024;  // that every card gives without being asked

#ifdef FNX_EMULATED

template <class Which>
std::string start(const Which& kernel, unsigned blocks, unsigned first_counter, void*) {
  return emulator::run(blocks, Which::kBlockSize, kernel.shared_bytes(), [&](void* shared) {
    kernel(Block{shared, first_counter});
  });
}

// A card may read a copy's source at any time until the host has waited. So the emulator reads it
// again then, and AddressSanitizer sees whether it is still there.
std::mutex unfinished_guard;
std::vector<const volatile char*> unfinished;

std::string copy(void* to, const void* from, size_t bytes, void*) {
  std::memcpy(to, from, bytes);
#ifdef FNX_SANITISED
  const std::lock_guard lock(unfinished_guard);
  if (bytes) unfinished.push_back(static_cast<const char*>(from));
#endif
  return {};
}

std::string wait_for(void*) {
  const std::lock_guard lock(unfinished_guard);
  for (const volatile char* source : std::exchange(unfinished, {})) (void)*source;
  return {};
}

#else

template <class Which>
__global__ void __launch_bounds__(Which::kBlockSize, Which::kResident)
    run(const __grid_constant__ Which kernel, unsigned first_counter) {
  extern __shared__ __align__(128) char shared[];
  kernel(Block{shared, first_counter});
}

std::string said(cudaError_t error) { return error ? cudaGetErrorString(error) : ""; }

template <class Which>
std::string start(const Which& kernel, unsigned blocks, unsigned first_counter, void* stream) {
  run<<<blocks, Which::kBlockSize, kernel.shared_bytes(), cudaStream_t(stream)>>>(kernel,
                                                                                  first_counter);
  return said(cudaGetLastError());
}

std::string copy(void* to, const void* from, size_t bytes, void* stream) {
  return said(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStream_t(stream)));
}

std::string wait_for(void* stream) { return said(cudaStreamSynchronize(cudaStream_t(stream))); }

#endif

std::atomic<unsigned> next_counter;

template <class Which>
std::string launch_as(const void* arguments, size_t bytes, unsigned blocks, void* stream) {
  Which kernel;
  if (bytes != sizeof kernel) return "its arguments have the wrong size";
  std::memcpy(static_cast<void*>(&kernel), arguments, bytes);
  if (kernel.shared_bytes() > kMostSharedBytes) return "these shapes need too much shared memory";
  return blocks ? start(kernel, blocks, next_counter.fetch_add(blocks), stream) : "";
}

// Calls use(kernel, name) for each kernel.
template <class Use>
void for_each_kernel(const Use& use) {
#define FNX_KERNEL(Which) use(Which{}, #Which)
  FNX_KERNEL(NarrowFloatProducts);
  FNX_KERNEL(WideFloatProducts);
  FNX_KERNEL(NarrowIntegerProducts);
  FNX_KERNEL(RoundInputs);
  FNX_KERNEL(WideIntegerProducts);
  FNX_KERNEL(Group);
  FNX_KERNEL(Decode);
  FNX_KERNEL(Tokenwise);
  FNX_KERNEL(RmsNorm);
  FNX_KERNEL(GatedMean);
  FNX_KERNEL(CausalConv);
  FNX_KERNEL(WriteCache);
  FNX_KERNEL(DeltaRule);
  FNX_KERNEL(AdvanceMemory);
  FNX_KERNEL(SelectBlocks);
  FNX_KERNEL(Attention);
  FNX_KERNEL(Affine);
  FNX_KERNEL(DenseAttention);
  FNX_KERNEL(Draw);
  FNX_KERNEL(LogProbabilities);
}

std::string launch(std::string_view wanted, const void* arguments, size_t bytes, unsigned blocks,
                   void* stream) {
  std::string error = "there is no such kernel";
  for_each_kernel([&](auto kernel, std::string_view name) {
    if (name == wanted) error = launch_as<decltype(kernel)>(arguments, bytes, blocks, stream);
  });
  return error;
}

}  // namespace fnx::cuda

// As JSON, each kernel's size and the layout of its fields.
extern "C" __attribute__((visibility("default"))) const char* fnx_layouts() {
  static const std::string layouts = [] {
    std::string items;
    fnx::cuda::for_each_kernel([&](auto kernel, const std::string& name) {
      const std::string fields = fnx::cuda::layout_of(kernel, &kernel);
      items += ",\"" + name + "\":[" + std::to_string(sizeof kernel) + "," + fields + "]";
    });
    return "{" + items.substr(1) + "}";
  }();
  return layouts.c_str();
}

#ifndef FNX_EMULATED
// CUDA would load a kernel at its first launch, which may fall within the recording of a graph.
// Returns what went wrong, or null.
extern "C" __attribute__((visibility("default"))) const char* fnx_load_kernels(int device) {
  cudaError_t error = cudaSetDevice(device);
  fnx::cuda::for_each_kernel([&](auto kernel, const char*) {
    cudaFuncAttributes unused;
    if (!error) error = cudaFuncGetAttributes(&unused, fnx::cuda::run<decltype(kernel)>);
  });
  return error ? cudaGetErrorString(error) : nullptr;
}
#endif
