// Prints one instruction set's hashes, for builds that Python cannot load.
#include <cstdio>

#include "kernels.h"

namespace fnx {
extern const Kernels portable, neon, avx2, avxvnni, avx512, avx512vnni, faulty;
}

int main() {
  std::printf("%s", fnx::hashes_of(fnx::TESTED).c_str());
  std::printf("neon is found\t%s\n", fnx::find_kernels("neon") ? "yes" : "no");
}
