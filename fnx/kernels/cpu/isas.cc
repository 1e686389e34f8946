// Which instruction sets this processor has.

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fnx {

extern const Kernels portable, avx2, avxvnni, avx512, avx512vnni, neon;
Kernels amx_kernels();

// The build defines FNX_HAS_ and the name of each instruction set that its compiler knows.
const Kernels* find_kernels(std::string_view isa) {
#ifdef __x86_64__
  [[maybe_unused]] static const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] static const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                                                  __builtin_cpu_supports("avx512vl") &&
                                                  __builtin_cpu_supports("avx512bw");
#endif
#if FNX_HAS_avx2
  if (isa == "avx2" && has_avx2) return &avx2;
#endif
#if FNX_HAS_avxvnni
  static const bool has_avxvnni = [] {
    unsigned features, others[3];
    return __get_cpuid_count(7, 1, &features, others, others + 1, others + 2) && features & 1 << 4;
  }();
  if (isa == "avxvnni" && has_avx2 && has_avxvnni) return &avxvnni;
#endif
#if FNX_HAS_avx512
  if (isa == "avx512" && has_avx512) return &avx512;
#endif
#if FNX_HAS_avx512vnni
  if (isa == "avx512vnni" && has_avx512 && __builtin_cpu_supports("avx512vnni")) return &avx512vnni;
#endif
#if FNX_HAS_amx && defined(__linux__)
  if (isa == "amx" && find_kernels("avx512vnni")) {
    static const bool has_amx = [] {
      constexpr unsigned kTilesOfBf16 = 1 << 24 | 1 << 22;
      constexpr int kAskPermission = 0x1023, kTileData = 18;  // Linux grants the tiles on request
      unsigned features, others[3];
      return __get_cpuid_count(7, 0, others, others + 1, others + 2, &features) &&
             (features & kTilesOfBf16) == kTilesOfBf16 && __builtin_cpu_supports("avx512bf16") &&
             !syscall(SYS_arch_prctl, kAskPermission, kTileData);
    }();
    static const Kernels amx = has_amx ? amx_kernels() : Kernels{};
    if (has_amx) return &amx;
  }
#endif
#if FNX_HAS_neon
  static const bool has_dot_products = [] {
#ifdef __APPLE__
    int has = 0;
    size_t size = sizeof has;
    return !sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) && has;
#else
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  }();
  if (isa == "neon" && has_dot_products) return &neon;
#endif
  return isa == "portable" ? &portable : nullptr;
}

}  // namespace fnx
