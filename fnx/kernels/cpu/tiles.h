// A tile of rows, and the factors that packed codes keep apart.

// `kLanes` rows of a part, `apart` from each other. Past `last`, the factors of that row repeat.
struct Tile {
  const Form& form;
  const MatrixRows& part;
  Index first, apart, last;
  EvenRows data;
  Index ahead;         // how far past each row's place its bytes are asked for
  const Vec* factors;  // of packed codes: a vector of scales for each group, and then the biases

  Index row(int lane) const { return std::min(first + lane * apart, last); }

  Rows rows(const uint8_t* start, Index row_bytes) const {
    Rows found;
    for (int lane = 0; lane < kLanes; ++lane) found.starts[lane] = start + row(lane) * row_bytes;
    return found;
  }
};

// A tile's scales or biases, a vector for each group. Those that a format lacks are zeros.
inline void load_factors(const Tile& tile, const uint8_t* stored, Vec* out) {
  const Form& form = tile.form;
  const Index groups = form.inputs / form.group, row_bytes = form.scale_bytes();
  if (!stored) return void(std::fill_n(out, groups, Vec{}));
  const Rows rows = tile.rows(stored, row_bytes);
  for (const uint8_t* row : rows.starts) {
    const uint8_t* later = row + (tile.apart > 1 ? 2 : kLanes) * row_bytes;
    for (Index at = 0; at < row_bytes; at += 64) __builtin_prefetch(later + at);
  }
  Index g = 0;
  for (; form.type == Float::kBF16 && g + 8 <= groups; g += 8) {  // several at once cost less
    Words pairs[4];
    load_quads(rows, 2 * g, pairs);
    for (int i = 0; i < 8; ++i)
      out[g + i] = Vec(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
  for (; form.float_bytes() == 1 && g + 16 <= groups; g += 16) {
    Words fours[4];
    load_quads(rows, g, fours);
    for (int i = 0; i < 16; ++i)
      out[g + i] =
          from_narrow(form.type, __builtin_convertvector(fours[i / 4] >> i % 4 * 8 & 255, Halves));
  }
  for (; g < groups; ++g) {
    out[g] = form.float_bytes() == 4 ? Vec(load_word(rows, 4 * g))
             : form.float_bytes() == 2
                 ? from_narrow(form.type, gather<Halves, uint16_t>(rows, 2 * g))
                 : from_narrow(form.type, gather<Halves, uint8_t>(rows, g));
  }
}

// Each bias is minus its scale times the code that stands for 0.
inline void load_zero_points(const Tile& tile, const Vec* scales, Vec* biases) {
  const Form& form = tile.form;
  const Index groups = form.inputs / form.group, bits = form.bits;
  if (form.offsets == Offsets::kZeroBytes) {
    const Rows rows = tile.rows(tile.part.biases, groups);
    for (Index g = 0; g < groups; ++g)
      biases[g] =
          -scales[g] * (signed_byte(gather<Words, uint8_t>(rows, g), 0) + float(1 << (bits - 1)));
    return;
  }
  Rows rows;
  Words shifts = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    rows.starts[lane] = tile.part.biases + tile.row(lane) * bits / 32 * 4 * groups;
    shifts[lane] = tile.row(lane) * bits % 32;
  }
  const auto put = [&](Index g, Words word) {
    biases[g] = -scales[g] * number(word >> shifts, 0, bits);
  };
  Index g = 0;
  for (; g + 4 <= groups; g += 4) {
    Words words[4];
    load_quads(rows, 4 * g, words);
    for (int i = 0; i < 4; ++i) put(g + i, words[i]);
  }
  for (; g < groups; ++g) put(g, load_word(rows, 4 * g));
}

// Memory for what a tile does not read in place.
struct TileScratch {
  Scratch factors, rows;
};

inline const Vec* packed_factors(const Tile& tile, Scratch& scratch) {
  const Form& form = tile.form;
  const Index groups = form.inputs / form.group;
  Vec *scales = scratch.of<Vec>(2 * groups), *biases = scales + groups;
  load_factors(tile, tile.part.scales, scales);
  form.offsets == Offsets::kBiases ? load_factors(tile, tile.part.biases, biases)
                                   : load_zero_points(tile, scales, biases);
  Vec row_scales = {};
  for (int lane = 0; lane < kLanes; ++lane)
    row_scales[lane] = tile.part.scale_of(tile.row(lane)) * scales_factor(form);
  for (Index g = 0; g < groups; ++g) scales[g] *= row_scales;
  return scales;
}

// Rows from `first` on, but none past `last`. `ahead` is in bytes.
[[gnu::noinline]] inline Tile tile_at(const Form& form, const MatrixRows& part, Index first,
                                      Index apart, Index last, Index ahead, TileScratch& scratch) {
  const Index size = form.row_bytes;
  Tile tile = {form, part, first, apart, last, {part.data + first * size, apart * size}, ahead, {}};
  if (first + (kLanes - 1) * apart > last) {
    uint8_t* copy = scratch.rows.of<uint8_t>(kLanes * size);
    for (int lane = 0; lane < kLanes; ++lane)
      std::memcpy(copy + lane * size, part.data + tile.row(lane) * size, size);
    tile.data = {copy, size};
  }
  if (form.encoding == Encoding::kPacked) tile.factors = packed_factors(tile, scratch.factors);
  return tile;
}
