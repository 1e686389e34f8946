// GGUF's types whose blocks have 256 values, and a code for each. A step's scale is a small
// multiple of the block's.

// A scale and a minimum, 6-bit multiples of both in 12 bytes, perhaps fifth bits, and the nibbles.
template <class Listed, int Bits>
struct AffineK : Format<Listed, (1 << Bits) - 1> {
  static constexpr bool kHasBias = true;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Words head[4];
    block.load(0, head);
    const Words scales =
        s < 4 ? field(head[1], 0, 6) : field(head[3], 0, 4) | field(head[1], 6, 2) << 4;
    const Words minima =
        s < 4 ? field(head[2], 0, 6) : field(head[3], 4, 4) | field(head[2], 6, 2) << 4;
    Codes codes = {};
    codes.scales[0] = low_float16(head[0]) * number(scales, s % 4 * 8, 8);
    codes.biases[0] = -low_float16(head[0] >> 16) * number(minima, s % 4 * 8, 8);
    add_plane(block, Listed::kBytes - 128 + s / 2 * 32, s % 2 * 4, 4, 0, codes);
    if constexpr (Bits == 5) add_plane(block, 16, s, 1, 4, codes);
    return codes;
  }
};

using Q4_K = AffineK<listed::Q4_K, 4>;
using Q5_K = AffineK<listed::Q5_K, 5>;

struct Q6_K : Format<listed::Q6_K, 63, 32> {
  static constexpr bool kIsSplit = true;
  static constexpr int kFirstWord = 0;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Codes codes = {};
    const Words scales = block.word(192 + s / 2 * 4);
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half)
      codes.scales[half] = block.float16(208) * signed_byte(scales, s % 2 * 2 + half);
    add_plane(block, (s / 4 * 2 + s % 2) * 32, (s & 2) * 2, 4, 0, codes);
    add_plane(block, 128 + s / 4 * 32, s % 4 * 2, 2, 4, codes);
    return codes;
  }
};

struct Q3_K : Format<listed::Q3_K, 7, 4> {
  static constexpr bool kIsSplit = true;
  static constexpr int kFirstWord = 0;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Codes codes = {};
    const Words low = field(block.word(96 + s / 2 % 2 * 4), s / 4 * 4, 4);
    const Words scales = low | field(block.word(104), s / 2 * 2, 2) << 4;
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half)
      codes.scales[half] = block.float16(108) * (number(scales, s % 2 * 16 + 8 * half, 8) - 32);
    add_plane(block, 32 + s / 4 * 32, s % 4 * 2, 2, 0, codes);
    add_plane(block, 0, s, 1, 2, codes);
    return codes;
  }
};

struct Q2_K : Format<listed::Q2_K, 3> {
  static constexpr bool kHasBias = true;
  static constexpr bool kIsSplit = true;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Codes codes = {};
    const Words both = block.half(2 * s);
    FNX_UNROLLED
    for (int half = 0; half < 2; ++half) {
      codes.scales[half] = block.float16(80) * number(both, 8 * half, 4);
      codes.biases[half] = -block.float16(82) * number(both, 8 * half + 4, 4);
    }
    add_plane(block, 16 + s / 4 * 32, s % 4 * 2, 2, 0, codes);
    return codes;
  }
};

struct IQ4_XS : Format<listed::IQ4_XS, kSigned> {
  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Words head[2];
    block.load(0, head);
    const Words scale = (head[1] >> 4 * s & 15) | head[0] >> (16 + 2 * s) << 4;
    Codes codes = {};
    codes.scales[0] = low_float16(head[0]) * (number(scale, 0, 6) - 32);
    load_nibbles(block, 8 + 16 * s, codes);
    look_up_all(listed::IQ4Levels{}, codes);
    return codes;
  }
};

struct TQ2_0 : Format<listed::TQ2_0, 3, 1> {
  static constexpr int kFirstWord = 0;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Codes codes = {};
    codes.scales[0] = block.float16(64);
    add_plane(block, s / 4 * 32, s % 4 * 2, 2, 0, codes);
    return codes;
  }
};

// A byte is a fraction, whose digits in base 3 are the codes. Runs of 32, 16 and 4 bytes each give
// their first digits, then their second, and so on.
struct TQ1_0 : Format<listed::TQ1_0, 2, 1> {
  static constexpr int kFirstWord = 0;

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int s) {
    Codes codes = {};
    codes.scales[0] = block.float16(52);
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const int quad = 8 * s + i;
      const int word = quad < 40 ? i : quad < 60 ? 8 + i % 4 : 12;
      const int digit = quad < 40 ? s : quad < 60 ? (quad - 40) / 4 : i % 4;
      const Words bytes = block.word(4 * word);
      codes.quads[i] = digits(bytes, digit) | digits(bytes >> 8, digit) << 8;
    }
    return codes;
  }

 private:
  // Of the first and the third byte.
  FNX_INLINE static Words digits(Words bytes, int digit) {
    const uint32_t power = 0x51'1b'09'03'01 >> 8 * digit & 255;
    const Words rest = (bytes & 255 * kEachHalf) * power & 255 * kEachHalf;
    return rest * 3 >> 8 & 3 * kEachHalf;
  }
};
