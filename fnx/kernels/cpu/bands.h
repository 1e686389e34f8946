// Products whose outputs each have a lane of their own. No sum crosses lanes, so an output's
// neighbours change no bit of it.

constexpr int kBandVectors = kLanes == 16 ? 4 : 2, kBandRows = 6;  // which fill the registers
constexpr Index kBandLanes = kBandVectors * kLanes;

struct Band {
  Vec parts[kBandVectors];

  float& operator[](Index lane) { return reinterpret_cast<float*>(parts)[lane]; }
};

// Adds to out[r] the sum over k of scalars[r * row_step + k * step] times bands[k]. Without
// `Adds`, out[r] counts as 0.
template <int Rows, bool Adds = true>
[[gnu::noinline]] void add_outer_products(const float* scalars, Index row_step, Index step,
                                          const Band* bands, Index count, Band* out) {
  Vec sums[Rows][kBandVectors] = {};
  for (Index k = 0; k < count; ++k, scalars += step) {
    const Band band = bands[k];
    for (int r = 0; r < Rows; ++r) {
      const Vec scalar = splat(scalars[r * row_step]);
      for (int v = 0; v < kBandVectors; ++v) sums[r][v] = fused(scalar, band.parts[v], sums[r][v]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kBandVectors; ++i) {
    Vec& total = out[i / kBandVectors].parts[i % kBandVectors];
    total = (Adds ? total : Vec{}) + sums[i / kBandVectors][i % kBandVectors];
  }
}
