// What a format unpacks to, and the pieces that formats share.

constexpr int kStep = 32;  // columns

// One step. A "quad" is four codes, a byte each. A value is (code - centre) * scale + bias.
struct Codes {
  Words quads[8];
  Vec scales[2], biases[2];  // of each half; only the first unless the format is split
};

// The columns that the 16 bytes of a half stand for, a digit each. A format takes the order that
// costs it least, and the inputs are put in that order once.
using Order = uint64_t;
constexpr Order kInOrder = 0x0123'4567'89ab'cdef;
constexpr Order kByTwos = 0x0246'1357'8ace'9bdf;
constexpr Order kByFours = 0x048c'159d'26ae'37bf;

FNX_INLINE constexpr int column_at(Order order, int place) {
  return place / 16 * 16 + (order >> (60 - place % 16 * 4) & 15);
}

constexpr int kSigned = 128;  // in place of the largest code, for codes that are signed bytes

// The defaults of a format, which overrides what differs. `Listed` has its sizes.
template <class Listed, int Largest, int Centre = 0>
struct Format : Listed {
  static constexpr int kLargest = Largest;
  static constexpr int kCentre = Centre;
  static constexpr bool kHasBias = false;
  static constexpr bool kIsSplit = false;  // with a scale for every 16 columns
  static constexpr Order kOrder = kInOrder;
  static constexpr int kFirstWord = Listed::kBytes % 4;  // where the words begin
  static constexpr bool kIsPacked = false;
};

constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kEachHalf = 0x00010001;

// The same field of each byte.
FNX_INLINE Words field(Words quad, int shift, int bits) {
  return quad >> shift & kEachByte * ((1 << bits) - 1);
}

// One field of each lane, as a float.
FNX_INLINE Vec number(Words word, int shift, int bits) {
  return to_floats(Ints(word >> shift & ((1 << bits) - 1)));
}

FNX_INLINE Vec signed_byte(Words word, int byte) {
  return to_floats(Ints(word << (24 - 8 * byte)) >> 24);
}

// GGUF keeps codes 0 to 15 in the low halves of 16 bytes, and 16 to 31 in the high halves.
template <class Block>
FNX_INLINE void load_nibbles(const Block& block, int at, Codes& codes) {
  Words both[4];
  block.load(at, both);
  FNX_UNROLLED
  for (int i = 0; i < 8; ++i) codes.quads[i] = field(both[i % 4], i / 4 * 4, 4);
}

// Adds a field of each of 32 bytes to the codes, as their bits from `place` up.
template <class Block>
FNX_INLINE void add_plane(const Block& block, int at, int shift, int bits, int place,
                          Codes& codes) {
  Words words[8];
  block.load(at, words);
  FNX_UNROLLED
  for (int i = 0; i < 8; ++i) codes.quads[i] |= field(words[i], shift, bits) << place;
}

template <class Levels>
FNX_INLINE void look_up_all(Levels levels, Codes& codes) {
  FNX_UNROLLED
  for (int i = 0; i < 8; ++i) codes.quads[i] = look_up(levels, codes.quads[i]);
}

template <int By, int... kEntries>
FNX_INLINE Table<(By + kEntries)...> raised(Table<kEntries...>) {
  return {};
}

// FP4's values are doubled and raised by this, so that they are unsigned integers.
constexpr int kFP4Centre = 12;

FNX_INLINE void look_up_fp4(Codes& codes) {
  look_up_all(raised<kFP4Centre>(listed::DoubledFP4Levels{}), codes);
}
