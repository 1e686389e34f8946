// Runs the start-up check on one instruction set, for builds that Python cannot load.
#include <cstdio>

#include "kernels.h"

namespace fnx {
extern const Kernels TESTED;
}

int main() {
  const char* op = fnx::first_disagreement(fnx::TESTED);
  std::printf("%s; neon is %sfound\n", op ? op : "agrees", fnx::find_kernels("neon") ? "" : "not ");
}
