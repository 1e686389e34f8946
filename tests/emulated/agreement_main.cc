// Runs the start-up check on one instruction set, for builds that Python cannot load.
#include <cstdio>

#include "kernels.h"

namespace fnx {
extern const Kernels portable, neon, avxvnni, avx512, avx512vnni, faulty;
Kernels amx_kernels();
}

int main() {
  const char* op = fnx::first_disagreement(fnx::TESTED);
  std::printf("%s; neon is %sfound\n", op ? op : "agrees", fnx::find_kernels("neon") ? "" : "not ");
}
