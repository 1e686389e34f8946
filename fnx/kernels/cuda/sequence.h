// Several kernels in one launch, as `ops/cuda/joining.py` lists them. Each is a step.
//
// Blocks draw tickets, and the tickets go through the steps in order. A block waits only for the
// steps whose buffers it touches. Those hold lower tickets, so they are running and no wait is
// endless.
#pragma once

#include "device.h"

namespace fnx::cuda {

struct Step {
  int kind;        // its place among the `Kernels`
  int first_word;  // of its arguments
  int end;         // of its tickets, where the next step's begin
  int waits;       // has a bit for each earlier step that must have ended
  FNX_FIELDS(kind, first_word, end, waits)
};

template <class... Kernels>
struct SequenceOf : Kernel {
  // These keep it within the 4 KiB that a launch may pass.
  static constexpr int kMostSteps = 24, kMostWords = 456;
  // Its counters: first of each step's finished blocks, then these, and then the steps' own.
  enum { kTickets = kMostSteps, kFinishedSteps, kOwnCounters };

  int count;
  Step steps[kMostSteps];
  Index words[kMostWords];
  FNX_FIELDS(count, steps, words)

  // It is -1 for a kernel that cannot be a step.
  template <class Which>
  static int kind_of() {
    int kind = 0;
    return ((std::is_same_v<Which, Kernels> || (++kind, false)) || ...) ? kind : -1;
  }

  template <class Which>
  FNX_ANYWHERE const Which& as(const Step& step) const {
    static_assert(Which::kBlockSize == kThreads);
    return *reinterpret_cast<const Which*>(words + step.first_word);
  }

  size_t shared_bytes() const {
    size_t most = sizeof(unsigned);
    for (const Step* step = steps; step < steps + count; ++step) {
      int kind = 0;
      ((most = kind++ == step->kind ? std::max(most, as<Kernels>(*step).shared_bytes()) : most),
       ...);
    }
    return most;
  }

  FNX_DEVICE void operator()(Block block) const {
    unsigned& drawn = block.as<unsigned>();
    if (!thread()) drawn = atomicInc(block.counter(kTickets), steps[count - 1].end - 1);
    __syncthreads();
    const int ticket = drawn;
    int own = 0;
    while (ticket >= steps[own].end) ++own;
    const unsigned first = first_ticket(own);
    const Block inner = {block.shared, ticket - first, block.first_counter + kOwnCounters + first};
    int kind = 0;
    (void)((kind++ == steps[own].kind && (run<Kernels>(steps[own], block, inner), true)) || ...);
    __syncthreads();
    if (!thread()) finish(own, block);
  }

  FNX_DEVICE unsigned first_ticket(int step) const { return step ? steps[step - 1].end : 0; }
  FNX_DEVICE unsigned blocks_of(int step) const { return steps[step].end - first_ticket(step); }

  template <class Which>
  FNX_DEVICE void run(const Step& step, Block block, Block inner) const {
    as<Which>(step).prepare(inner);
    if (thread() < count && step.waits >> thread() & 1) {
      const volatile unsigned* finished = block.counter(thread());
      while (*finished < blocks_of(thread())) __nanosleep(32);
      __threadfence();
    }
    __syncthreads();
    as<Which>(step)(inner);
  }

  // The last block of all leaves the counters at zero. By then nothing waits on them.
  FNX_DEVICE void finish(int step, Block block) const {
    __threadfence();
    if (atomicAdd(block.counter(step), 1u) + 1 < blocks_of(step)) return;
    __threadfence();
    if (int(atomicInc(block.counter(kFinishedSteps), count - 1)) + 1 < count) return;
    __threadfence();
    for (int i = 0; i < count; ++i) *block.counter(i) = 0;
  }
};

}  // namespace fnx::cuda
