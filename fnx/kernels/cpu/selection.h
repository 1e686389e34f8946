// One token's best blocks, three at a time.

inline void offer_blocks(const Selection& s, Index token, Index finished, Best& best) {
  static thread_local Scratch scratch;
  const Index width = round_up(s.width, spec::kChains), size = (s.heads + 3) * width;
  float *queries = scratch.of<float>(size + 3 * s.heads), *panel = queries + s.heads * width;
  float* const matches = queries + size;  // [heads, 3]
  std::fill_n(queries, size, 0.f);
  for (Index h = 0; h < s.heads; ++h)
    std::copy_n(s.queries + (token * s.heads + h) * s.width, s.width, queries + h * width);

  const float* const keys[] = {panel, panel + width, panel + 2 * width};
  const float scale = spec::score_scale(s.width);
  for (Index first = 0; first < finished; first += 3) {
    const Index count = std::min<Index>(3, finished - first);
    for (Index n = 0; n < count; ++n)
      widen(s.type, s.pooled, s.place(token, first + n), s.width, panel + n * width);
    in_tiles<4>(0, s.heads, [&](Index h, auto some) {
      auto& own = *reinterpret_cast<float(*)[some][3]>(matches + 3 * h);
      dot_products(keys, queries + h * width, width, own);
    });
    for (Index n = 0; n < count; ++n) {
      const auto match = [&](Index h) { return matches[3 * h + n]; };
      best.offer(spec::rank_of(spec::block_score(s.heads, scale, match), first + n));
    }
  }
}

void select_blocks(const Selection& s) { select_with(s, offer_blocks); }
