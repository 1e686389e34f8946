// The gated delta rule. A memory's columns never meet, so a strip of them stays in the first cache
// while all the tokens pass.

constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;

struct Strip {
  Vec parts[kStripVectors];

  // A vector at a time, since the compiler would copy a whole strip in halves of them.
  FNX_INLINE static Strip of(const float* at, Index count) {
    Strip strip;
    FNX_UNROLLED
    for (int i = 0; i < kStripVectors; ++i)
      strip.parts[i] = count > i * kLanes ? load_some(at + i * kLanes, count - i * kLanes) : Vec{};
    return strip;
  }

  FNX_INLINE void write(float* at, Index count) const {
    FNX_UNROLLED
    for (int i = 0; i < kStripVectors; ++i) {
      if (count > i * kLanes) store_some(at + i * kLanes, count - i * kLanes, parts[i]);
    }
  }
};

constexpr Index kTokensInOnePass = 8;  // with which the memory's own traffic is the cost

// Asks for a head's memory bit by bit, in several streams, while the head before is worked on.
struct LookAhead {
  static constexpr Index kStreams = 4, kLine = 16;
  const float* memory;
  Index size, asked = 0;

  // The floats of a line in each stream.
  FNX_INLINE void ask() {
    if (asked >= size) return;
    for (Index i = 0; i < kStreams; ++i)
      __builtin_prefetch(memory + (i * size + asked) / kStreams, 0, 2);
    asked += kStreams * kLine;
  }
};

// Where a head's arrays lie.
struct Head {
  const Delta& d;
  Index number, row = number / d.heads, first_token = row * d.tokens * d.heads + number % d.heads;

  Index at(Index token) const { return first_token + token * d.heads; }
  Index place(Index k, Index column) const {
    return (number * d.key_width + k) * d.value_width + column;
  }
  const float* key(Index token) const { return d.keys + at(token) * d.key_width; }
  Vec decay(Index token) const { return splat(spec::fading(d.log_decays[at(token)])); }
};

// Calls run(head, the next one's `LookAhead`).
template <class Run>
void for_each_head(const Delta& d, const Run& run) {
  const Index size = d.key_width * d.value_width, heads = d.batch * d.heads;
  const Index together = d.tokens > kTokensInOnePass ? 1 : (heads - 1) / (3 * thread_count()) + 1;
  parallel((heads + together - 1) / together, 4 * heads * d.tokens * size, [&](Index task) {
    const Index first = task * together, stop = std::min(heads, first + together);
    LookAhead ahead = {d.memory + first * size, size};
    for (Index head = first; head < stop; ++head) {
      while (ahead.asked < ahead.size) ahead.ask();
      ahead = {d.memory + (head + 1) * size, head + 1 < stop ? size : 0};
      run(Head{d, head}, ahead);
    }
  });
}

// Calls run(head, first column, columns, the strip of each row, the look ahead).
template <class Run>
void for_each_strip(const Delta& d, const Run& run) {
  for_each_head(d, [&](const Head& head, LookAhead& ahead) {
    static thread_local Scratch scratch;
    Strip* memory = scratch.of<Strip>(d.key_width);
    for (Index first = 0; first < d.value_width; first += kStrip) {
      const Index count = std::min<Index>(kStrip, d.value_width - first), width = d.value_width;
      const float* from = d.memory + head.place(0, first);
      for (Index k = 0; k < d.key_width; ++k) memory[k] = Strip::of(from + k * width, count);
      run(head, first, count, memory, ahead);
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
                              const float* next_key, LookAhead& ahead) {
  // So that two passes, which is the least, ask for all of the next head.
  constexpr int kRowsPerAsk = 2 * LookAhead::kStreams * LookAhead::kLine / kStrip;
  Recalled totals = {};
  for (Index first = 0; first < key_width; first += spec::kShortRun) {
    Strip by_query = {}, by_key = {};
    for (Index k = first; k < std::min<Index>(first + spec::kShortRun, key_width); ++k) {
      if (k % kRowsPerAsk == 0) ahead.ask();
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
  for_each_strip(d, [&](const Head& head, Index first, Index count, Strip* memory,
                        LookAhead& ahead) {
    const Index rows = d.key_width;
    Recalled recalled = pass_over<false, true>(memory, rows, Unwritten(), head.key(0), ahead);
    Index live = 0;  // a blank key makes all the memory NaN
    while (live < d.tokens && !is_blank(head.key(live))) ++live;
    for (Index t = live; t < d.tokens; ++t) {
      for (float* out : {outputs, deltas})
        std::fill_n(out + head.at(t) * d.value_width + first, count, NAN);
    }
    for (Index t = 0; t < live; ++t) {
      const Index at = head.at(t), place = at * d.value_width + first;
      Unwritten token = {head.key(t), queries + at * rows, head.decay(t),
                         Strip::of(values + place, count)};
      for (int i = 0; i < kStripVectors; ++i) {
        Vec& part = token.delta.parts[i];
        part = spec::delta_of(part, recalled.by_key.parts[i], token.decay, splat(betas[at]));
      }
      recalled = t + 1 < live ? pass_over<true, true>(memory, rows, token, head.key(t + 1), ahead)
                              : pass_over<true, false>(memory, rows, token, nullptr, ahead);
      token.delta.write(deltas + place, count);
      recalled.by_query.write(outputs + place, count);
    }
  });
}

FNX_INLINE void remember(Strip& memory, Vec decay, float key, const Strip& delta) {
  FNX_UNROLLED
  for (int i = 0; i < kStripVectors; ++i)
    memory.parts[i] = spec::remember(memory.parts[i], decay, splat(key), delta.parts[i]);
}

// For a few tokens the memory is read and written once, in order.
inline void advance_in_one_pass(const Delta& d, const float* deltas, const int32_t* starts,
                                const int32_t* stops, float* advanced) {
  for_each_head(d, [&](const Head& head, LookAhead& ahead) {
    const Index start = std::max(starts[head.row], 0), strips = d.value_width / kStrip;
    const Index count = std::min<Index>(stops[head.row], d.tokens) - start;
    static thread_local Scratch scratch;  // in their own places, the tokens would share cache sets
    Strip* const own = scratch.of<Strip>(strips * kTokensInOnePass);
    const float* keys[kTokensInOnePass];
    Vec decays[kTokensInOnePass];
    for (Index t = 0; t < count; ++t) {
      std::memcpy(own + t * strips, deltas + head.at(start + t) * d.value_width, 4 * d.value_width);
      keys[t] = head.key(start + t);
      decays[t] = head.decay(start + t);
    }
    const float* from = d.memory + head.place(0, 0);
    float* to = advanced + head.place(0, 0);
    for (Index k = 0, rows = d.key_width; k < rows; ++k) {
      for (Index i = 0; i < strips; ++i, from += kStrip, to += kStrip) {
        if (i * kStrip % (LookAhead::kStreams * LookAhead::kLine) == 0) ahead.ask();
        Strip memory = Strip::of(from, kStrip);
        for (Index t = 0; t < count; ++t)
          remember(memory, decays[t], keys[t][k], own[t * strips + i]);
        memory.write(to, kStrip);
      }
    }
  });
}

// `advanced` may be the memory itself.
void advance_memory(const Delta& d, const float* deltas, const int32_t* starts,
                    const int32_t* stops, float* advanced) {
  if (d.tokens <= kTokensInOnePass && d.value_width % kStrip == 0)
    return advance_in_one_pass(d, deltas, starts, stops, advanced);
  for_each_strip(d, [&](const Head& head, Index first, Index count, Strip* memory, LookAhead&) {
    const Index rows = d.key_width, stop = std::min<Index>(stops[head.row], d.tokens);
    for (Index t = std::max(starts[head.row], 0); t < stop; ++t) {
      const Strip delta = Strip::of(deltas + head.at(t) * d.value_width + first, count);
      const Vec decay = head.decay(t);
      const float* key = head.key(t);
      for (Index k = 0; k < rows; ++k) remember(memory[k], decay, key[k], delta);
    }
    for (Index k = 0; k < rows; ++k) memory[k].write(advanced + head.place(k, first), count);
  });
}
