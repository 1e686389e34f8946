// One token's best blocks, in position order. Ties go to the earlier block.

inline void select_for(const Selection& s, Index token) {
  const Index finished = std::min((Index{s.positions[token]} + 1) / s.block, s.blocks);
  int32_t* chosen = s.out + token * s.budget;
  std::iota(chosen, chosen + s.budget, 0);
  if (finished <= s.budget) return;

  static thread_local Scratch scratch;
  const Index width = round_up(s.width, kLanes);
  float *queries = scratch.of<float>((s.heads + 3) * width), *panel = queries + s.heads * width;
  std::fill_n(queries, (s.heads + 3) * width, 0.f);
  for (Index h = 0; h < s.heads; ++h)
    std::copy_n(s.queries + (token * s.heads + h) * s.width, s.width, queries + h * width);

  // A heap of negated scores and ids, whose top is the worst of the best so far.
  std::vector<std::pair<float, int32_t>> best(s.budget, {1.f, 0});
  const float* const keys[] = {panel, panel + width, panel + 2 * width};
  for (Index first = 0; first < finished; first += 3) {
    const Index count = std::min<Index>(3, finished - first);
    for (Index n = 0; n < count; ++n)
      widen(s.type, s.pooled, (token / s.tokens * s.blocks + first + n) * s.width, s.width,
            panel + n * width);
    float scores[3] = {};
    in_tiles<4>(0, s.heads, [&](Index h, auto some) {
      float matches[some][3];
      dot_products(keys, queries + h * width, width, width, matches);
      for (int i = 0; i < 3 * some; ++i) scores[i % 3] += std::max(0.f, matches[i / 3][i % 3]);
    });
    for (Index n = 0; n < count; ++n) {
      if (-scores[n] >= best.front().first) continue;
      std::pop_heap(best.begin(), best.end());
      best.back() = {-scores[n], first + n};
      std::push_heap(best.begin(), best.end());
    }
  }
  for (Index i = 0; i < s.budget; ++i) chosen[i] = best[i].second;
  std::sort(chosen, chosen + s.budget);
}

void select_blocks(const Selection& s) {
  const Index tokens = s.batch * s.tokens;
  parallel(tokens, tokens * (s.positions[0] + s.tokens) / s.block * s.heads * s.width,
           [&](Index token) { select_for(s, token); });
}
