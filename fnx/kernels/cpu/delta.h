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

// The forward pass and the commit both write a token with this, so they round alike.
inline Vec remember(Vec memory, Vec decay, Vec key, Vec delta) {
  return multiply_add(key, delta, decay * memory);
}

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

void delta_rule(const Delta& d, const float* queries, const float* values, const float* betas,
                float* outputs, float* deltas) {
  for_each_strip(d, [&](Index, const auto& at, Index, Index first, Index count, Strip* memory) {
    Strip delta = {};
    Vec decay = {};
    for (Index t = 0; t < d.tokens; ++t) {
      const float *key = d.keys + at(t) * d.key_width, *query = queries + at(t) * d.key_width;
      const float* last_key = d.keys + at(t ? t - 1 : 0) * d.key_width;
      Strip by_key = {}, by_query = {};
      float overlap = 0;
      // Each token is written just before the next one reads, so the last costs no write.
      const auto read_memory = [&](auto writes) {
        for (Index k = 0; k < d.key_width; ++k) {
          overlap += query[k] * key[k];
          for (int i = 0; i < kStripVectors; ++i) {
            Vec part = memory[k].parts[i];
            if (writes)
              memory[k].parts[i] = part = remember(part, decay, splat(last_key[k]), delta.parts[i]);
            by_key.parts[i] = multiply_add(splat(key[k]), part, by_key.parts[i]);
            by_query.parts[i] = multiply_add(splat(query[k]), part, by_query.parts[i]);
          }
        }
      };
      t ? read_memory(std::true_type{}) : read_memory(std::false_type{});
      decay = splat(std::exp(d.log_decays[at(t)]));
      const Index place = at(t) * d.value_width + first;
      Strip output = Strip::of(values + place, count);
      for (int i = 0; i < kStripVectors; ++i) {
        delta.parts[i] = betas[at(t)] * (output.parts[i] - decay * by_key.parts[i]);
        output.parts[i] = decay * by_query.parts[i] + overlap * delta.parts[i];
      }
      delta.write(deltas + place, count);
      output.write(outputs + place, count);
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
    for (Index t = 0; t < count; ++t) decays[t] = std::exp(d.log_decays[at(t)]);
    for (Index k = 0; k < d.key_width; ++k) {
      const float* from = d.memory + task * size + k * width;
      float* to = advanced + task * size + k * width;
      if (count <= 0 && from != to) std::copy_n(from, width, to);
      for (Index t = 0; t < count; ++t, from = to) {
        const Vec decay = splat(decays[t]), key = splat(d.keys[at(t) * d.key_width + k]);
        const float* delta = deltas + at(t) * width;
        for (Index i = 0; i < width; i += kLanes)
          store(to + i, remember(load(from + i), decay, key, load(delta + i)));
      }
    }
  });
}

// `advanced` may be the memory itself.
void advance_memory(const Delta& d, const float* deltas, const int32_t* starts,
                    const int32_t* stops, float* advanced) {
  if (d.tokens <= kTokensInOnePass && d.value_width % kLanes == 0)
    return advance_in_one_pass(d, deltas, starts, stops, advanced);
  for_each_strip(d, [&](Index row, const auto& at, Index start, Index first, Index count,
                        Strip* memory) {
    for (Index t = std::max(starts[row], 0); t < std::min<Index>(stops[row], d.tokens); ++t) {
      const Strip delta = Strip::of(deltas + at(t) * d.value_width + first, count);
      const Vec decay = splat(std::exp(d.log_decays[at(t)]));
      const float* key = d.keys + at(t) * d.key_width;
      for (Index k = 0; k < d.key_width; ++k) {
        for (int i = 0; i < kStripVectors; ++i) {
          memory[k].parts[i] = remember(memory[k].parts[i], decay, splat(key[k]), delta.parts[i]);
        }
      }
    }
    for (Index k = 0; k < d.key_width; ++k)
      memory[k].write(advanced + start + k * d.value_width, count);
  });
}
