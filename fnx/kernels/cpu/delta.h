// The gated delta rule. A memory's columns never meet, so a strip of them stays in the first cache
// while all the tokens pass.

constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;

struct Strip {
  Vec parts[kStripVectors];

  static Strip of(const float* at, Index count) {
    if (count == kStrip) return read<Strip>(at);
    Strip strip = {};
    std::memcpy(&strip, at, 4 * count);
    return strip;
  }

  void write(float* at, Index count) const {
    if (count == kStrip) return void(std::memcpy(at, this, sizeof *this));
    std::memcpy(at, this, 4 * count);
  }
};

// Calls run(batch row, index of a token's head, first column, columns, the strip of each row).
template <class Run>
void for_each_strip(const Delta& d, const Run& run) {
  const Index size = d.key_width * d.value_width;
  parallel(d.batch * d.heads, 4 * d.batch * d.heads * d.tokens * size, [&](Index task) {
    static thread_local Scratch scratch;
    Strip* memory = scratch.of<Strip>(d.key_width);
    const Index row = task / d.heads;
    for (Index i = 0; i < size; i += 16) __builtin_prefetch(d.memory + task * size + i, 0, 2);
    const auto at = [&](Index t) { return (row * d.tokens + t) * d.heads + task % d.heads; };
    for (Index first = 0; first < d.value_width; first += kStrip) {
      const Index count = std::min<Index>(kStrip, d.value_width - first),
                  start = task * size + first;
      for (Index k = 0; k < d.key_width; ++k)
        memory[k] = Strip::of(d.memory + start + k * d.value_width, count);
      run(row, at, start, first, count, memory);
    }
  });
}

// A token whose delta is known, but which the memory does not hold yet.
struct Unwritten {
  const float *key, *query;
  Vec decay;
  Strip delta;
};

struct Recalled {
  Strip by_query, by_key;
};

// One pass writes a token, reads its output, and recalls the next token's key.
template <bool Writes, bool HasNext>
FNX_INLINE Recalled pass_over(Strip* memory, Index key_width, const Unwritten token,
                              const float* next_key) {
  Recalled totals = {};
  for (Index first = 0; first < key_width; first += spec::kShortRun) {
    Strip by_query = {}, by_key = {};
    for (Index k = first; k < std::min<Index>(first + spec::kShortRun, key_width); ++k) {
      FNX_UNROLLED
      for (int i = 0; i < kStripVectors; ++i) {
        Vec part = memory[k].parts[i];
        if (Writes) {
          part = spec::remember(part, token.decay, splat(token.key[k]), token.delta.parts[i]);
          by_query.parts[i] = fused(splat(token.query[k]), part, by_query.parts[i]);
        }
        if (Writes && HasNext) memory[k].parts[i] = part;
        if (HasNext) by_key.parts[i] = fused(splat(next_key[k]), part, by_key.parts[i]);
      }
    }
    FNX_UNROLLED
    for (int i = 0; i < kStripVectors; ++i) {
      totals.by_query.parts[i] += by_query.parts[i];
      totals.by_key.parts[i] += by_key.parts[i];
    }
  }
  return totals;
}

void delta_rule(const Delta& d, const float* queries, const float* values, const float* betas,
                float* outputs, float* deltas) {
  if (!d.tokens) return;
  for_each_strip(d, [&](Index, const auto& at, Index, Index first, Index count, Strip* memory) {
    const auto key = [&](Index t) { return d.keys + at(t) * d.key_width; };
    Recalled recalled = pass_over<false, true>(memory, d.key_width, Unwritten(), key(0));
    for (Index t = 0; t < d.tokens; ++t) {
      const Index place = at(t) * d.value_width + first;
      Unwritten token = {key(t), queries + at(t) * d.key_width,
                         splat(spec::fading(d.log_decays[at(t)])),
                         Strip::of(values + place, count)};
      for (int i = 0; i < kStripVectors; ++i) {
        Vec& part = token.delta.parts[i];
        part = spec::delta_of(part, recalled.by_key.parts[i], token.decay, splat(betas[at(t)]));
      }
      recalled = t + 1 < d.tokens ? pass_over<true, true>(memory, d.key_width, token, key(t + 1))
                                  : pass_over<true, false>(memory, d.key_width, token, nullptr);
      token.delta.write(deltas + place, count);
      recalled.by_query.write(outputs + place, count);
    }
  });
}

constexpr Index kTokensInOnePass = 4;

// For a few tokens the memory's own traffic is the cost, so it is read and written once, in order.
inline void advance_in_one_pass(const Delta& d, const float* deltas, const int32_t* starts,
                                const int32_t* stops, float* advanced) {
  const Index size = d.key_width * d.value_width, width = d.value_width;
  parallel(d.batch * d.heads, 4 * d.batch * d.heads * size, [&](Index task) {
    const Index row = task / d.heads, start = std::max(starts[row], 0);
    const Index count = std::min<Index>(stops[row], d.tokens) - start;
    const auto at = [&](Index t) {
      return (row * d.tokens + start + t) * d.heads + task % d.heads;
    };
    float decays[kTokensInOnePass];
    for (Index t = 0; t < count; ++t) decays[t] = spec::fading(d.log_decays[at(t)]);
    for (Index k = 0; k < d.key_width; ++k) {
      const float* from = d.memory + task * size + k * width;
      float* to = advanced + task * size + k * width;
      if (count <= 0 && from != to) std::copy_n(from, width, to);
      for (Index t = 0; t < count; ++t, from = to) {
        const Vec decay = splat(decays[t]), key = splat(d.keys[at(t) * d.key_width + k]);
        const float* delta = deltas + at(t) * width;
        for (Index i = 0; i < width; i += kLanes)
          store(to + i, spec::remember(load(from + i), decay, key, load(delta + i)));
      }
    }
  });
}

// `advanced` may be the memory itself.
void advance_memory(const Delta& d, const float* deltas, const int32_t* starts,
                    const int32_t* stops, float* advanced) {
  if (d.tokens <= kTokensInOnePass && d.value_width % kLanes == 0)
    return advance_in_one_pass(d, deltas, starts, stops, advanced);
  for_each_strip(
      d, [&](Index row, const auto& at, Index start, Index first, Index count, Strip* memory) {
        for (Index t = std::max(starts[row], 0); t < std::min<Index>(stops[row], d.tokens); ++t) {
          const Strip delta = Strip::of(deltas + at(t) * d.value_width + first, count);
          const Vec decay = splat(spec::fading(d.log_decays[at(t)]));
          const float* key = d.keys + at(t) * d.key_width;
          for (Index k = 0; k < d.key_width; ++k) {
            for (int i = 0; i < kStripVectors; ++i) {
              memory[k].parts[i] =
                  spec::remember(memory[k].parts[i], decay, splat(key[k]), delta.parts[i]);
            }
          }
        }
        for (Index k = 0; k < d.key_width; ++k)
          memory[k].write(advanced + start + k * d.value_width, count);
      });
}
