// GGUF's types whose blocks have 32 or 64 values.

// A scale, perhaps a bias, perhaps 32 fifth bits, and the nibbles.
template <class Listed, int Bits, bool HasBias>
struct Nibbles : Format<Listed, (1 << Bits) - 1, HasBias ? 0 : 1 << (Bits - 1)> {
  static constexpr bool kHasBias = HasBias;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int) {
    Codes codes = {};
    codes.scales[0] = block.float16(0);
    if constexpr (HasBias) codes.biases[0] = block.float16(2);
    load_nibbles(block, Listed::kBytes - 16, codes);
    if constexpr (Bits == 5) {
      const Words fifths = block.word(Listed::kBytes - 20);
      uint32_t spreader = 0x02040810;  // copies four bits to each byte, shifted by one more
#ifndef __CUDACC__
      asm("" : "+r"(spreader));  // or the compiler turns each product into six slower instructions
#endif
      FNX_UNROLLED
      for (int i = 0; i < 8; ++i)
        codes.quads[i] |= (fifths >> 4 * i & 15) * spreader & 16 * kEachByte;
    }
    return codes;
  }
};

using Q4_0 = Nibbles<listed::Q4_0, 4, false>;
using Q4_1 = Nibbles<listed::Q4_1, 4, true>;
using Q5_0 = Nibbles<listed::Q5_0, 5, false>;
using Q5_1 = Nibbles<listed::Q5_1, 5, true>;

struct Q8_0 : Format<listed::Q8_0, kSigned> {
  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int) {
    Codes codes = {};
    codes.scales[0] = block.float16(0);
    block.load(2, codes.quads);
    return codes;
  }
};

struct IQ4_NL : Format<listed::IQ4_NL, kSigned> {
  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int) {
    Codes codes = Q4_0::step(block, 0);
    look_up_all(listed::IQ4Levels{}, codes);
    return codes;
  }
};

// A scale, and four consecutive codes in each byte.
struct Q2_0 : Format<listed::Q2_0, 3, 1> {
  static constexpr Order kOrder = kByFours;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Codes codes = {};
    codes.scales[0] = block.float16(0);
    Words halves[2];
    block.load(2 + 8 * s, halves);
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) codes.quads[i] = field(halves[i / 4], i % 4 * 2, 2);
    return codes;
  }
};

// An exponent, and FP4 nibbles.
struct MXFP4 : Format<listed::MXFP4, 2 * kFP4Centre, kFP4Centre> {
  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int) {
    Codes codes = {};
    const Words exponent = block.byte(0);
    // 2 ^ (exponent - 128), which is subnormal for the lowest two.
    codes.scales[0] = as_floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    load_nibbles(block, 1, codes);
    look_up_fp4(codes);
    return codes;
  }
};

// Four unsigned E4M3 scales, and for each 8 bytes of FP4 nibbles, the low ones first.
struct NVFP4 : Format<listed::NVFP4, 2 * kFP4Centre, kFP4Centre> {
  static constexpr bool kIsSplit = true;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Codes codes = {};
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half) {
      const Words scale = block.byte(2 * s + half);
      codes.scales[half] = 128 * low_float16(scale == 127 ? Words{} : (scale & 127) << 7);
    }
    Words both[4];
    block.load(4 + 16 * s, both);
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) codes.quads[i] = field(both[i / 4 * 2 + i % 2], (i & 2) * 2, 4);
    look_up_fp4(codes);
    return codes;
  }
};
