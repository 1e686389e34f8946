// One token's attention over its selected keys, in position order, for the heads of one key head.

constexpr int kAttendedKeys = 24;  // that are widened to floats at a time

inline void attend(const Attention& a, Index token, Index key_head) {
  const Index position = std::max(a.positions[token], 0), open = (position + 1) / a.block * a.block;
  const Index in_blocks = std::min(open, a.budget * a.block),
              count = in_blocks + position + 1 - open;
  const Index heads = a.heads / a.key_heads, width = round_up(a.width, 2 * kLanes);
  const Index first_head = token * a.heads + key_head * heads,
              room = round_up(count, kAttendedKeys);

  static thread_local Scratch scratch;
  const Index zeroed = (2 * heads + kAttendedKeys) * width;
  float* queries = scratch.of<float>(zeroed + heads * (room + 1));
  float *mixed = queries + heads * width, *panel = mixed + heads * width;
  float *weights = queries + zeroed, *masses = weights + heads * room;
  std::fill_n(queries, zeroed, 0.f);
  for (Index h = 0; h < heads; ++h)
    std::copy_n(a.queries + (first_head + h) * a.width, a.width, queries + h * width);

  const auto place = [&](Index n) {
    const Index slot = n < in_blocks
                           ? a.blocks[token * a.budget + n / a.block] * a.block + n % a.block
                           : open + n - in_blocks;
    const Index held = std::clamp<Index>(slot, 0, std::min(position, a.capacity - 1));
    return ((token / a.tokens * a.capacity + held) * a.key_heads + key_head) * a.width;
  };
  const auto fill_panel = [&](const void* cache, Index first) {
    const Index size = std::min<Index>(kAttendedKeys, count - first),
                bytes = a.type == Float::kF32 ? 4 : 2;
    for (Index n = 0; n < size; ++n) {
      widen(a.type, cache, place(first + n), a.width, panel + n * width);
      const char* next =
          static_cast<const char*>(cache) + bytes * place(std::min(first + n + 4, count - 1));
      for (Index at = 0; at < bytes * a.width; at += 64) __builtin_prefetch(next + at);
    }
    return size;
  };

  const float scale = 1 / std::sqrt(float(a.width));
  for (Index first = 0; first < count; first += kAttendedKeys) {
    for (Index n = 0, size = fill_panel(a.keys, first); n < size; n += 3) {
      const float* const keys[] = {panel + n * width, panel + (n + 1) * width,
                                   panel + (n + 2) * width};
      in_tiles<4>(0, heads, [&](Index h, auto some) {
        float sums[some][3];
        dot_products(keys, queries + h * width, width, width, sums);
        for (int i = 0; i < 3 * some; ++i)
          weights[(h + i / 3) * room + first + n + i % 3] = sums[i / 3][i % 3] * scale;
      });
    }
  }
  for (Index h = 0; h < heads; ++h) {
    float* own = weights + h * room;
    const float peak = *std::max_element(own, own + count);
    masses[h] = 0;
    for (Index n = 0; n < count; ++n) masses[h] += own[n] = std::exp(own[n] - peak);
  }
  for (Index first = 0; first < count; first += kAttendedKeys) {
    const Index size = fill_panel(a.values, first);
    in_tiles<6>(0, heads, [&](Index h, auto some) {
      for (Index k = 0; k < width; k += 2 * kLanes) {
        Vec sums[some][2];
        const auto at = [&](int i) { return mixed + (h + i / 2) * width + k + i % 2 * kLanes; };
        for (int i = 0; i < 2 * some; ++i) sums[i / 2][i % 2] = load(at(i));
        for (Index n = 0; n < size; ++n) {
          for (int i = 0; i < 2 * some; ++i) {
            const Vec weight = splat(weights[(h + i / 2) * room + first + n]);
            sums[i / 2][i % 2] = multiply_add(weight, load(panel + n * width + k + i % 2 * kLanes),
                                              sums[i / 2][i % 2]);
          }
        }
        for (int i = 0; i < 2 * some; ++i) store(at(i), sums[i / 2][i % 2]);
      }
    });
  }
  for (Index h = 0; h < heads; ++h) {
    for (Index k = 0; k < a.width; ++k)
      a.out[(first_head + h) * a.width + k] = mixed[h * width + k] / masses[h];
  }
}

void attention(const Attention& a) {
  const Index tokens = a.batch * a.tokens,
              keys = std::min<Index>(a.positions[0] + a.tokens, (a.budget + 1) * a.block);
  parallel(tokens * a.key_heads, 2 * tokens * keys * a.heads * a.width,
           [&](Index task) { attend(a, task / a.key_heads, task % a.key_heads); });
}
