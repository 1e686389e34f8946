// Reading a lane from each of several rows, and the look-ups that formats need, on each
// instruction set.

// The same place in each of a tile's rows.
struct Rows {
  const uint8_t* at[kLanes];
};

#if FNX_AVX512
using Register = __m512i;
#define FNX_X86(name) _mm512_##name
#elif FNX_AVX2
using Register = __m256i;
#define FNX_X86(name) _mm256_##name
#endif

template <class Lanes, class Item, size_t... kLane>
FNX_INLINE Lanes gather(const Rows& rows, Index offset, std::index_sequence<kLane...>) {
  return Lanes{read<Item>(rows.at[kLane] + offset)...};
}

// One item of each row.
template <class Lanes, class Item>
FNX_INLINE Lanes gather(const Rows& rows, Index offset) {
  return gather<Lanes, Item>(rows, offset, std::make_index_sequence<kLanes>{});
}

FNX_INLINE Words load_word(const Rows& rows, Index offset) {
  return gather<Words, uint32_t>(rows, offset);
}

// Transposes 16 bytes of each row: quads[i] has the row's bytes 4 i to 4 i + 3.
FNX_INLINE void load_quads(const Rows& rows, Index offset, Words* quads) {
#if FNX_AVX2
  const auto piece = [&](int lane) { return read<__m128i>(rows.at[lane] + offset); };
  Register lines[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
#if FNX_AVX512
    lines[i] = _mm512_inserti32x4(_mm512_castsi128_si512(piece(i)), piece(i + 4), 1);
    lines[i] = _mm512_inserti32x4(_mm512_inserti32x4(lines[i], piece(i + 8), 2), piece(i + 12), 3);
#else
    lines[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(piece(i)), piece(i + 4), 1);
#endif
  }
  const Register low[] = {FNX_X86(unpacklo_epi32)(lines[0], lines[1]),
                          FNX_X86(unpacklo_epi32)(lines[2], lines[3])};
  const Register high[] = {FNX_X86(unpackhi_epi32)(lines[0], lines[1]),
                           FNX_X86(unpackhi_epi32)(lines[2], lines[3])};
  quads[0] = Words(FNX_X86(unpacklo_epi64)(low[0], low[1]));
  quads[1] = Words(FNX_X86(unpackhi_epi64)(low[0], low[1]));
  quads[2] = Words(FNX_X86(unpacklo_epi64)(high[0], high[1]));
  quads[3] = Words(FNX_X86(unpackhi_epi64)(high[0], high[1]));
#elif FNX_NEON
  const auto line = [&](int lane) { return read<uint32x4_t>(rows.at[lane] + offset); };
  const uint32x4x2_t even = vzipq_u32(line(0), line(2)), odd = vzipq_u32(line(1), line(3));
  for (int i = 0; i < 2; ++i) {
    quads[2 * i] = Words(vzip1q_u32(even.val[i], odd.val[i]));
    quads[2 * i + 1] = Words(vzip2q_u32(even.val[i], odd.val[i]));
  }
#else
  for (int i = 0; i < 4; ++i) quads[i] = load_word(rows, offset + 4 * i);
#endif
}

// Replaces each byte, which must be below 16, by that entry of the table.
template <class Entries>
FNX_INLINE Words look_up(Entries, Words quad) {
  static constexpr uint32_t kWords[] = {Entries::word(0), Entries::word(1), Entries::word(2),
                                        Entries::word(3)};
  const int8_t* table = reinterpret_cast<const int8_t*>(kWords);
#if FNX_AVX512
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), Register(quad)));
#elif FNX_AVX2
  return Words(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), Register(quad)));
#elif FNX_NEON
  return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(quad)));
#else
  Words found = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int shift = 0; shift < 32; shift += 8)
      found[lane] |= uint32_t(uint8_t(table[quad[lane] >> shift & 15])) << shift;
  }
  return found;
#endif
}

#if FNX_AVX512
// The entries of a range of a book, by the indices' bits below its size. A gather from memory would
// take longer than all these permutations.
template <int Entries, int Count>
FNX_INLINE void permute_entries(const uint16_t* entries, const Words (&pairs)[Count],
                                Register (&found)[Count]) {
  const auto is_in_upper_half = [&](int i) {
    return _mm512_test_epi16_mask(Register(pairs[i]), _mm512_set1_epi16(Entries / 2));
  };
  if constexpr (Entries == 128) {
    const auto line = [&](int i) { return read<Register>(entries + 32 * i); };
    const Register lines[] = {line(0), line(1), line(2), line(3)};
    FNX_UNROLLED
    for (int i = 0; i < Count; ++i) {
      // A permutation leaves the indices that its mask skips for the next one.
      const __mmask32 upper = is_in_upper_half(i);
      found[i] = _mm512_mask2_permutex2var_epi16(lines[0], Register(pairs[i]), ~upper, lines[1]);
      found[i] = _mm512_mask2_permutex2var_epi16(lines[2], found[i], upper, lines[3]);
    }
  } else {
    Register upper[Count];
    permute_entries<Entries / 2>(entries, pairs, found);
    permute_entries<Entries / 2>(entries + Entries / 2, pairs, upper);
    FNX_UNROLLED
    for (int i = 0; i < Count; ++i)
      found[i] = _mm512_mask_blend_epi16(is_in_upper_half(i), found[i], upper[i]);
  }
}
#endif

// Replaces each half of each lane by that entry of the book.
template <class Book, int Count>
FNX_INLINE void look_up_pairs(Words (&pairs)[Count]) {
  const uint16_t* entries = Book::entries();
#if FNX_AVX512
  Register found[Count];
  permute_entries<Book::kEntries>(entries, pairs, found);
  FNX_UNROLLED
  for (int i = 0; i < Count; ++i) pairs[i] = Words(found[i]);
#else
  uint16_t halves[2 * kLanes * Count];
  std::memcpy(halves, pairs, sizeof halves);
  for (uint16_t& half : halves) half = entries[half];
  std::memcpy(pairs, halves, sizeof halves);
#endif
}
