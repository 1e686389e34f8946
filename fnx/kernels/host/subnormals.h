// XLA's threads flush subnormals to zero, and x86 and Arm disagree on which results those are. So
// the kernels keep them, as IEEE 754 says.
#pragma once

#include <cstdint>

namespace fnx {

// The thread keeps subnormals and rounds to the nearest while one of these lives.
class KeepingSubnormals {
 public:
  KeepingSubnormals() : before_(mode()) {
    if (before_ & kUnusual) set_mode(before_ & ~kUnusual);
  }
  ~KeepingSubnormals() {
    if (before_ & kUnusual) set_mode(before_);
  }
  KeepingSubnormals(const KeepingSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  using Mode = uint32_t;
  static constexpr Mode kUnusual = 0xe040;  // flushing results, the rounding, and flushing inputs

  static Mode mode() {
    Mode now;
    asm volatile("stmxcsr %0" : "=m"(now));
    return now;
  }
  static void set_mode(Mode wanted) { asm volatile("ldmxcsr %0" ::"m"(wanted) : "memory"); }
#elif defined(__aarch64__)
  using Mode = uint64_t;
  static constexpr Mode kUnusual = 0x1c80000;  // flushing, the rounding, and flushing float16

  static Mode mode() {
    Mode now;
    asm volatile("mrs %0, fpcr" : "=r"(now));
    return now;
  }
  static void set_mode(Mode wanted) { asm volatile("msr fpcr, %0" ::"r"(wanted) : "memory"); }
#else
  using Mode = int;
  static constexpr Mode kUnusual = 0;

  static Mode mode() { return 0; }
  static void set_mode(Mode) {}
#endif

  const Mode before_;
};

}  // namespace fnx
