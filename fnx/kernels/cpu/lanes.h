// Reading a lane from each of several rows, and the look-ups that formats need, on each
// instruction set.

// The same place in each of a tile's rows.
struct Rows {
  const uint8_t* starts[kLanes];

  FNX_INLINE const uint8_t* operator[](int lane) const { return starts[lane]; }
};

// The same for rows that are evenly spaced, whose addresses then fit in a few registers.
struct EvenRows {
  const uint8_t* first;
  Index stride;

  FNX_INLINE const uint8_t* operator[](int lane) const {
    const uint8_t* of_four = first + lane / 4 * 4 * stride;
    asm("" : "+r"(of_four));  // or the compiler keeps a pointer for each lane, in memory
    return of_four + lane % 4 * stride;
  }
};

#if FNX_AVX512
using Register = __m512i;
#elif FNX_AVX2
using Register = __m256i;
#endif

template <class Lanes, class Item, class Rows, size_t... kLane>
FNX_INLINE Lanes gather(const Rows& rows, Index offset, std::index_sequence<kLane...>) {
  return Lanes{read<Item>(rows[kLane] + offset)...};
}

// One item of each row.
template <class Lanes, class Item, class Rows>
FNX_INLINE Lanes gather(const Rows& rows, Index offset) {
  return gather<Lanes, Item>(rows, offset, std::make_index_sequence<kLanes>{});
}

// Two bytes of each row. A blend costs less than an insertion, so AVX2 reads each amid its
// neighbours, none of which lies before the first row's or past the last one's.
FNX_INLINE Halves load_halves(const EvenRows& rows, Index offset) {
#if FNX_AVX2 && !FNX_AVX512
  const auto around = [&](int lane) { return read<__m128i>(rows[lane] + offset - 2 * lane); };
  __m128i low = _mm_blend_epi16(around(0), around(1), 1 << 1);
  __m128i high = _mm_blend_epi16(around(4), around(5), 1 << 5);
  low = _mm_blend_epi16(_mm_blend_epi16(low, around(2), 1 << 2), around(3), 1 << 3);
  high = _mm_blend_epi16(_mm_blend_epi16(high, around(6), 1 << 6), around(7), 1 << 7);
  return Halves(_mm_blend_epi32(low, high, 0b1100));
#else
  return gather<Halves, uint16_t>(rows, offset);
#endif
}

template <class Rows>
FNX_INLINE Words load_word(const Rows& rows, Index offset) {
  return gather<Words, uint32_t>(rows, offset);
}

// Transposes 16 bytes of each row: quads[i] has the row's bytes 4 i to 4 i + 3.
template <class Rows>
FNX_INLINE void load_quads(const Rows& rows, Index offset, Words* quads) {
#if FNX_AVX2
  const auto piece = [&](int lane) { return read<__m128i>(rows[lane] + offset); };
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
#else
  const auto line = [&](int lane) { return read<uint32x4_t>(rows[lane] + offset); };
  const uint32x4x2_t even = vzipq_u32(line(0), line(2)), odd = vzipq_u32(line(1), line(3));
  for (int i = 0; i < 2; ++i) {
    quads[2 * i] = Words(vzip1q_u32(even.val[i], odd.val[i]));
    quads[2 * i + 1] = Words(vzip2q_u32(even.val[i], odd.val[i]));
  }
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
#else
  return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(quad)));
#endif
}

#if FNX_AVX512
// The entries of a range of a book, by the indices' bits below its size. A gather from memory would
// take up to twice as long as all these permutations.
template <int Entries>
FNX_INLINE Register permuted(const uint16_t* entries, Register indices) {
  const Register half = _mm512_set1_epi16(Entries / 2);
  const __mmask32 is_upper = _mm512_test_epi16_mask(indices, half);
  if constexpr (Entries > 128) {
    return _mm512_mask_blend_epi16(is_upper, permuted<Entries / 2>(entries, indices),
                                   permuted<Entries / 2>(entries + Entries / 2, indices));
  } else {
    // The first leaves the indices that its mask skips for the second.
    const auto line = [&](int i) { return read<Register>(entries + 32 * i); };
    const __mmask32 is_lower = _mm512_testn_epi16_mask(indices, half);
    const Register some = _mm512_mask2_permutex2var_epi16(line(0), indices, is_lower, line(1));
    return _mm512_mask2_permutex2var_epi16(line(2), some, is_upper, line(3));
  }
}
#endif

// Replaces each half of each lane by that entry of the book.
template <class Book, int Count>
FNX_INLINE void look_up_pairs(Words (&pairs)[Count]) {
  const uint16_t* entries = Book::entries();
#if FNX_AVX512
  FNX_UNROLLED
  for (int i = 0; i < Count; ++i) {
    asm volatile("" : "+r"(entries));  // or the compiler shares the loads, and spills all else
    pairs[i] = Words(permuted<Book::kEntries>(entries, Register(pairs[i])));
  }
#else
  using Eight = uint16_t __attribute__((vector_size(16)));
  uint16_t indices[Count][2 * kLanes];
  std::memcpy(indices, pairs, sizeof indices);
  asm("" : "+m"(indices));  // loading each is faster than extracting it
  FNX_UNROLLED
  for (int i = 0; i < Count; ++i) {
    const auto eight = [&](const uint16_t* at) {
      return Eight{entries[at[0]], entries[at[1]], entries[at[2]], entries[at[3]],
                   entries[at[4]], entries[at[5]], entries[at[6]], entries[at[7]]};
    };
#if FNX_AVX2
    pairs[i] = Words(_mm256_set_m128i(__m128i(eight(indices[i] + 8)), __m128i(eight(indices[i]))));
#else
    pairs[i] = Words(eight(indices[i]));
#endif
  }
#endif
}
