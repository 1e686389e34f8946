// Codes with the lowest bits first and their scales apart, as MLX, compressed-tensors, NVFP4 and
// MXFP4 store them in safetensors. A block is one step, and has only the codes.

template <int Bits>
struct PackedSizes {
  static constexpr int kValues = kStep, kBytes = 4 * Bits;
};

// `kUnsigned` stands for centred codes too.
template <int Bits, Levels Kind = Levels::kUnsigned>
struct Packed : Format<PackedSizes<Bits>, Bits == 8 || Kind == Levels::kIQ4 ? kSigned
                                          : Kind == Levels::kFP4            ? 2 * kFP4Centre
                                                                            : (1 << Bits) - 1> {
  static constexpr bool kIsPacked = true;
  static constexpr bool kHasBias = true;
  static constexpr Order kOrder = Bits == 4 ? kByTwos : Bits == 2 ? kByFours : kInOrder;

  FNX_INLINE static float centre(const Form& form) {
    if (Kind == Levels::kFP4) return kFP4Centre;
    return (form.levels == Levels::kCentred ? 1 << (Bits - 1) : 0) - (Bits == 8 ? 128 : 0);
  }

  template <class Block>
  FNX_INLINE static Codes step(const Block& block, int) {
    Words words[Bits];
    block.load(0, words);
    Codes codes = {};
    FNX_UNROLLED
    for (int i = 0; i < 8; ++i) codes.quads[i] = quad(words, i);
    if constexpr (Kind == Levels::kFP4) look_up_fp4(codes);
    if constexpr (Kind == Levels::kIQ4) look_up_all(listed::IQ4Levels{}, codes);
    return codes;
  }

 private:
  FNX_INLINE static Words quad(const Words (&words)[Bits], int i) {
    if constexpr (Bits == 8) {
      return words[i] ^ 128 * kEachByte;
    } else if constexpr (Bits == 4 || Bits == 2) {
      return field(words[i * Bits / 8], i * Bits % 8, Bits);
    } else {
      constexpr uint32_t kTwo = (1 << 2 * Bits) - 1, kOneOfEachTwo = ((1 << Bits) - 1) * kEachHalf;
      const int word = 4 * Bits * i / 32, shift = 4 * Bits * i % 32;
      Words four = words[word] >> shift;
      if (shift + 4 * Bits > 32) four |= words[(word + 1) % Bits] << (32 - shift);
      const Words twos = (four & kTwo) | (four << (16 - 2 * Bits) & kTwo << 16);
      return (twos & kOneOfEachTwo) | (twos << (8 - Bits) & kOneOfEachTwo << 8);
    }
  }
};

// A packed format's centre and groups are known only from its form.
template <class Format>
FNX_INLINE float centre_of(const Form& form) {
  if constexpr (Format::kIsPacked) return Format::centre(form);
  return Format::kCentre;
}

template <class Format>
FNX_INLINE bool is_split(const Form& form) {
  return Format::kIsPacked ? form.group == 16 : Format::kIsSplit;
}

// Steps hold FP4's levels doubled.
FNX_INLINE float scales_factor(const Form& form) { return form.levels == Levels::kFP4 ? 0.5f : 1; }

FNX_INLINE bool fills_steps(const Form& form) {
  return form.inputs % kStep == 0 && (form.group == 16 || form.group % kStep == 0);
}

// There is none for FP8, whose levels are no integers, or for groups that straddle steps.
template <class Run>
FNX_INLINE bool with_packed_format(const Form& form, const Run& run) {
  if (!fills_steps(form) || form.levels == Levels::kFP8 || form.rows_per_scale > 1) return false;
  if (form.levels == Levels::kFP4) return run(Packed<4, Levels::kFP4>{}), true;
  if (form.levels == Levels::kIQ4) return run(Packed<4, Levels::kIQ4>{}), true;
  // clang-format off
  switch (form.bits) {
    case 2: return run(Packed<2>{}), true;
    case 3: return run(Packed<3>{}), true;
    case 4: return run(Packed<4>{}), true;
    case 5: return run(Packed<5>{}), true;
    case 6: return run(Packed<6>{}), true;
    case 8: return run(Packed<8>{}), true;
    default: return false;
  }
  // clang-format on
}
