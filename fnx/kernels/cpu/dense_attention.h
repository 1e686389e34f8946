// Attention from every patch of an image to every other, a split of keys at a time. Each query has
// a lane of a band.

constexpr Index kQueriesTogether = 256;  // which share a split while it is in the cache

// A band's softmax so far. Its totals and masses are relative to its peaks.
struct RunningSoftmax {
  Band *queries, *totals, *peak, *mass;

  static Index bands(Index width) { return 2 * width + 2; }

  RunningSoftmax(Band* memory, Index width)
      : queries(memory), totals(memory + width), peak(totals + width), mass(peak + 1) {}

  // `weights` has room for a split, and then for its own totals.
  void attend(const float* keys, const float* values, Index count, Index width, Band* weights) {
    Band* const mixed = weights + spec::kSplitKeys;
    in_tiles<kBandRows>(0, count, [&](Index key, auto rows) {
      add_outer_products<rows, false>(keys + key * width, width, 1, queries, width, weights + key);
    });
    Band own_peak, own_mass;
    for (int v = 0; v < kBandVectors; ++v) {
      Vec highest = splat(-INFINITY), sum = {};
      for (Index key = 0; key < count; ++key)
        highest = weights[key].parts[v] > highest ? weights[key].parts[v] : highest;
      for (Index key = 0; key < count; ++key)
        sum += weights[key].parts[v] = spec::fading(weights[key].parts[v] - highest);
      own_peak.parts[v] = highest;
      own_mass.parts[v] = sum;
    }
    in_tiles<kBandRows>(0, width, [&](Index k, auto rows) {
      add_outer_products<rows, false>(values + k, 1, width, weights, count, mixed + k);
    });
    for (int v = 0; v < kBandVectors; ++v) {
      const spec::Merge<Vec> merge(peak->parts[v], own_peak.parts[v]);
      peak->parts[v] = merge.peak;
      mass->parts[v] = merge(mass->parts[v], own_mass.parts[v]);
      for (Index k = 0; k < width; ++k)
        totals[k].parts[v] = merge(totals[k].parts[v], mixed[k].parts[v]);
    }
  }
};

inline void attend_densely(const DenseAttention& a, Index head, Index first, Index stop) {
  const Index bands = (stop - first + kBandLanes - 1) / kBandLanes;
  const Index each = RunningSoftmax::bands(a.width), start = head * a.patches * a.width;
  static thread_local Scratch scratch;
  Band* const memory = scratch.of<Band>(bands * each + spec::kSplitKeys + a.width);
  std::fill_n(memory, bands * each, Band{});
  const auto softmax = [&](Index band) { return RunningSoftmax(memory + band * each, a.width); };

  const float scale = spec::score_scale(a.width);
  for (Index i = 0; i < stop - first; ++i) {
    const RunningSoftmax own = softmax(i / kBandLanes);
    const float* query = a.queries + start + (first + i) * a.width;
    for (Index k = 0; k < a.width; ++k) own.queries[k][i % kBandLanes] = query[k] * scale;
    (*own.peak)[i % kBandLanes] = -INFINITY;
  }
  for (Index key = 0; key < a.count; key += spec::kSplitKeys) {
    const Index at = start + key * a.width,
                count = std::min<Index>(spec::kSplitKeys, a.count - key);
    for (Index band = 0; band < bands; ++band)
      softmax(band).attend(a.keys + at, a.values + at, count, a.width, memory + bands * each);
  }
  for (Index i = 0; i < stop - first; ++i) {
    const RunningSoftmax own = softmax(i / kBandLanes);
    float* out = a.out + ((first + i) * a.heads + head) * a.width;
    for (Index k = 0; k < a.width; ++k)
      out[k] = own.totals[k][i % kBandLanes] / (*own.mass)[i % kBandLanes];
  }
}

void dense_attention(const DenseAttention& a) {
  const Index groups = (a.patches + kQueriesTogether - 1) / kQueriesTogether;
  parallel(a.heads * groups, 2 * a.heads * a.patches * a.count * a.width, [&](Index task) {
    const Index first = task % groups * kQueriesTogether;
    attend_densely(a, task / groups, first, std::min(first + kQueriesTogether, a.patches));
  });
}
