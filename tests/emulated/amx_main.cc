// AMX has bits of its own. This prints the largest errors of its product and of its attention.
#include <cstdio>
#include <random>

#include "kernels.h"

namespace fnx {
extern const Kernels portable;
Kernels amx_kernels();
}  // namespace fnx

using namespace fnx;
using Floats = std::vector<float>;

// As a share of the largest value.
template <class Run>
void print_error(Index size, const Run& run) {
  Floats found(size), expected(size);
  run(amx_kernels(), found.data());
  run(portable, expected.data());
  float error = 0, peak = 0;
  for (Index i = 0; i < size; ++i) {
    error = spec::larger(error, std::abs(found[i] - expected[i]));
    peak = std::max(peak, std::abs(expected[i]));
  }
  std::printf("%g\n", error / peak);
}

int main() {
  constexpr Index kRows = 271, kWidth = 37, kOutputs = 67;
  std::minstd_rand generator;
  Floats x(kRows * kWidth + 2);
  std::vector<uint16_t> weights;
  for (float& value : x) {
    value = (int(generator() % 2001) - 1000) / 1024.f;
    weights.push_back(bits_as<uint32_t>(value) >> 16);
  }
  print_error(kRows * kOutputs, [&](const Kernels& kernels, float* out) {
    kernels.biased_product({kRows, kWidth, kOutputs, &x[1], Float::kBF16, weights.data(), &x[0], out});
  });
  print_error(kRows * kWidth, [&](const Kernels& kernels, float* out) {
    kernels.dense_attention({1, kRows, kWidth, kRows - 2, &x[0], &x[1], &x[2], out, true});
  });
}
