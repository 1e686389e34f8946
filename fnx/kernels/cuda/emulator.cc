// Runs a block's threads as fibres. They start by `ucontext`, but switch by a long jump, which
// makes no system call. A fortified `_longjmp` would refuse to change stacks.
#undef _FORTIFY_SOURCE
#ifdef __APPLE__
#define _XOPEN_SOURCE 600
#define _DARWIN_C_SOURCE
#endif

#include "emulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cfenv>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

namespace emulator {

Place thread, block, block_size;

namespace {

constexpr unsigned kLanes = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 128 * 1024;

// The compiler's own jumps are faster, above all under the sanitiser, which intercepts the
// library's.
#ifdef __x86_64__
using Saved = void* [5];
#define FNX_SAVE __builtin_setjmp
// Through a pointer, or the compiler would see which registers it uses, and trust the others.
void (*const volatile jump_to)(Saved) = [](Saved saved) { __builtin_longjmp(saved, 1); };
#else
using Saved = jmp_buf;
#define FNX_SAVE _setjmp
void jump_to(Saved saved) { _longjmp(saved, 1); }
#endif

enum class Waits { kNothing, kWarp, kBlock, kEnd };

struct Fibre {
  Saved saved;
  std::unique_ptr<char[]> stack;
  bool has_started;
  Waits waits;
  unsigned exchanges;
};

Fibre fibres[kMostThreads];
Offer offered[2][kMostThreads];  // exchanges alternate, so that one wait serves each
Saved scheduler;
std::function<void()> body;
const char* fault;
bool is_reversed, votes, any_voted;

void wait(Waits what) {
  Fibre& own = fibres[thread.x];
  own.waits = what;
  if (!FNX_SAVE(own.saved)) jump_to(scheduler);
}

void live() {
  for (;;) {
    body();
    wait(Waits::kEnd);
  }
}

[[gnu::noinline]] void resume(unsigned number) {
  Fibre& fibre = fibres[number];
  thread.x = number;
  if (FNX_SAVE(scheduler)) return;
  if (fibre.has_started) jump_to(fibre.saved);
  fibre.has_started = true;
  if (!fibre.stack) fibre.stack.reset(new char[kStackBytes + 4096]);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fibre.stack.get();
  start.uc_stack.ss_size = kStackBytes + number % 61 * 64;  // or all would share one cache set
  makecontext(&start, live, 0);
  setcontext(&start);
}

unsigned in_turn(unsigned i, unsigned count) { return is_reversed ? count - 1 - i : i; }

// Until each lane waits for the block, or has ended.
void run_warp(unsigned first) {
  for (unsigned waiting = kLanes; waiting && !fault;) {
    waiting = 0;
    for (unsigned i = 0; i < kLanes && !fault; ++i) {
      const unsigned number = first + in_turn(i, kLanes);
      if (fibres[number].waits != Waits::kEnd) resume(number);
      waiting += fibres[number].waits == Waits::kWarp;
    }
    if (waiting % kLanes && !fault) fault = "only part of a warp came to a call that needs it all";
  }
}

void run_block() {
  const unsigned threads = block_size.x, warps = threads / kLanes;
  for (unsigned i = 0; i < threads; ++i) fibres[i].waits = Waits::kNothing, fibres[i].exchanges = 0;
  for (unsigned waiting = threads; waiting && !fault;) {
    any_voted = std::exchange(votes, false);
    for (unsigned i = 0; i < warps; ++i) run_warp(in_turn(i, warps) * kLanes);
    waiting = std::count_if(fibres, fibres + threads,
                            [](const Fibre& fibre) { return fibre.waits == Waits::kBlock; });
    if (waiting % threads && !fault) fault = "only part of a block came to a barrier";
  }
}

}  // namespace

std::string run(unsigned blocks, unsigned threads, size_t shared_bytes,
                const std::function<void(void*)>& kernel) {
  static std::mutex turn;
  const std::lock_guard lock(turn);
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);  // XLA's threads flush subnormals, and a card does not
  const char* order = std::getenv("FNX_EMULATED_ORDER");
  is_reversed = order && order == std::string("reversed");
  fault = order && !is_reversed ? "FNX_EMULATED_ORDER can only be 'reversed'" : nullptr;
  void* shared = operator new(shared_bytes, std::align_val_t(128));
  body = [&] { kernel(shared); };
  block_size.x = threads;
  for (unsigned i = 0; i < blocks && !fault; ++i) {
    block.x = in_turn(i, blocks);
    std::memset(shared, 0xff, shared_bytes);
    run_block();
  }
  operator delete(shared, std::align_val_t(128));
  std::fesetenv(&callers);
  if (!fault) return {};
  for (Fibre& fibre : fibres) fibre.has_started = false;
  return fault;
}

void fail(const char* what) {
  fault = what;
  jump_to(scheduler);
  std::abort();
}

bool wait_for_block(bool vote) {
  votes |= vote;
  wait(Waits::kBlock);
  return any_voted;
}

void wait_for_warp() { wait(Waits::kWarp); }

const Offer* exchange(Offer own) {
  const unsigned number = thread.x, turn = fibres[number].exchanges++ % 2;
  offered[turn][number] = own;
  wait(Waits::kWarp);
  return offered[turn] + number / kLanes * kLanes;
}

}  // namespace emulator
