// Launching the kernels. nvcc compiles this for a card, and a C++ compiler for the emulator.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "attention.h"
#include "delta.h"
#include "expert_cache.h"
#include "float_products.h"
#include "integer_products.h"
#include "launch.h"
#include "sampling.h"
#include "selection.h"
#include "sequence.h"
#include "streams.h"
#include "tokenwise.h"
#include "tower.h"

namespace fnx::cuda {

constexpr size_t kMostSharedBytes = 48 * 1024;  // that every card gives without being asked

// The kernels of a few tokens, but for those that need larger blocks.
struct Sequence : SequenceOf<NarrowFloatProducts, NarrowIntegerProducts, Tokenwise, RmsNorm,
                             GatedMean, CausalConv, WriteCache, DeltaRule, AdvanceMemory,
                             SelectBlocks, Attention, LookUp, Fetch, Release> {};

#ifdef FNX_EMULATED

template <class Which>
std::string start(const Which& kernel, unsigned blocks, unsigned first_counter, void*) {
  return emulator::run(blocks, Which::kBlockSize, kernel.shared_bytes(), [&](void* shared) {
    kernel(Block{shared, blockIdx.x, first_counter});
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
  kernel(Block{shared, blockIdx.x, first_counter});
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
  const unsigned counters = Sequence::kOwnCounters + blocks;
  return blocks ? start(kernel, blocks, next_counter.fetch_add(counters), stream) : "";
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
  FNX_KERNEL(BiasedProduct);
  FNX_KERNEL(DenseAttention);
  FNX_KERNEL(Draw);
  FNX_KERNEL(LogProbabilities);
  FNX_KERNEL(LookUp);
  FNX_KERNEL(Fetch);
  FNX_KERNEL(Release);
  FNX_KERNEL(Sequence);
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

using namespace fnx::cuda;

#define FNX_EXPORTED extern "C" __attribute__((visibility("default")))

// As JSON, each struct's size, the layout of its fields, and its kind as a step.
FNX_EXPORTED const char* fnx_layouts() {
  static const std::string layouts = [] {
    std::string items;
    const auto add = [&](auto fields, const std::string& name) {
      const int kind = Sequence::kind_of<decltype(fields)>();
      items += ",\"" + name + "\":[" + std::to_string(sizeof fields) + "," +
               layout_of(fields, &fields) + "," + std::to_string(kind) + "]";
    };
    for_each_kernel(add);
    add(Slot{}, "Slot"), add(Pool{}, "Pool"), add(Directory{}, "Directory"), add(Found{}, "Found");
    return "{" + items.substr(1) + "}";
  }();
  return layouts.c_str();
}

// The rest return what went wrong, or null. They act on the card that this thread last loaded onto.
#ifdef FNX_EMULATED

FNX_EXPORTED const char* fnx_load_kernels(int) { return nullptr; }

FNX_EXPORTED const char* fnx_pin(void** address, size_t bytes) {
  return (*address = std::malloc(bytes)) ? nullptr : "out of memory";
}

FNX_EXPORTED const char* fnx_set_directory(const Directory* given) {
  return directory = *given, nullptr;
}

#else

static const char* or_null(cudaError_t error) {
  cudaGetLastError();  // or the next launch would report it again
  return error ? cudaGetErrorString(error) : nullptr;
}

// CUDA would load a kernel at its first launch, which may fall within the recording of a graph.
FNX_EXPORTED const char* fnx_load_kernels(int device) {
  cudaError_t error = cudaSetDevice(device);
  for_each_kernel([&](auto kernel, const char*) {
    cudaFuncAttributes unused;
    if (!error) error = cudaFuncGetAttributes(&unused, run<decltype(kernel)>);
  });
  return or_null(error);
}

// A card finds this memory at the address that the host does.
FNX_EXPORTED const char* fnx_pin(void** address, size_t bytes) {
  return or_null(cudaHostAlloc(address, bytes, cudaHostAllocMapped | cudaHostAllocPortable));
}

FNX_EXPORTED const char* fnx_unpin(void* address) {
  const cudaError_t error = cudaDeviceSynchronize();
  return or_null(error ? error : cudaFreeHost(address));
}

FNX_EXPORTED const char* fnx_set_directory(const Directory* given) {
  const cudaError_t error = cudaMemcpyToSymbol(directory, given, sizeof *given);
  return or_null(error ? error : cudaStreamSynchronize(nullptr));
}

#endif
