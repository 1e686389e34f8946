// One token's attention over its selected keys, for the heads of one key head.

class Attender {
 public:
  Attender(const Attention& a, Index token, Index key_head)
      : a_(a),
        keys_(a, token, key_head),
        heads_(a.heads / a.key_heads),
        width_(round_up(a.width, std::max(2 * kLanes, spec::kChains))),
        first_head_(token * a.heads + key_head * heads_) {
    static thread_local Scratch scratch;
    const Index size = (3 * heads_ + kPanelKeys) * width_ + heads_ * (kRoom + 4);
    queries_ = scratch.of<float>(size);
    totals_ = queries_ + heads_ * width_;
    mixed_ = totals_ + heads_ * width_;
    panel_ = mixed_ + heads_ * width_;
    weights_ = panel_ + kPanelKeys * width_;
    softmaxes_ = reinterpret_cast<Softmax*>(weights_ + heads_ * kRoom);
    std::fill_n(queries_, size, 0.f);
    for (Index h = 0; h < heads_; ++h) {
      std::copy_n(a.queries + (first_head_ + h) * a.width, a.width, queries_ + h * width_);
      softmaxes_[h].peak = -INFINITY;
    }
  }

  void run() {
    for (Index first = 0; first < keys_.count; first += spec::kSplitKeys) {
      const Index count = std::min<Index>(spec::kSplitKeys, keys_.count - first);
      score(first, count);
      weigh(count);
      mix(first, count);
      merge();
    }
    for (Index h = 0; h < heads_; ++h) {
      float* const out = a_.out + (first_head_ + h) * a_.width;
      for (Index k = 0; k < a_.width; ++k) out[k] = totals_[h * width_ + k] / softmaxes_[h].mass;
    }
  }

 private:
  static constexpr Index kPanelKeys = 24;  // that are widened to floats at a time
  static constexpr Index kRoom = spec::kSplitKeys + 16;

  struct Softmax {
    float peak, mass, split_peak, split_mass;
  };

  // Asks for those rows of the other cache that are needed next.
  void fill_panel(const void* cache, Index first, Index count, const void* other, Index ahead) {
    const Index bytes = a_.type == Float::kF32 ? 4 : 2;
    for (Index n = 0; n < count; ++n) {
      widen(a_.type, cache, keys_.place(first + n), a_.width, panel_ + n * width_);
      const Index later = std::min(first + n + ahead, keys_.count - 1);
      const char* next = static_cast<const char*>(other) + bytes * keys_.place(later);
      for (Index at = 0; at < bytes * a_.width; at += 64) __builtin_prefetch(next + at, 0, 2);
    }
  }

  void score(Index first, Index count) {
    const float scale = spec::score_scale(a_.width);
    for (Index done = 0; done < count; done += kPanelKeys) {
      const Index size = std::min(kPanelKeys, count - done);
      fill_panel(a_.keys, first + done, size, a_.values, 0);
      for (Index n = 0; n < size; n += 3) {
        const float* const keys[] = {panel_ + n * width_, panel_ + (n + 1) * width_,
                                     panel_ + (n + 2) * width_};
        in_tiles<4>(0, heads_, [&](Index h, auto some) {
          float sums[some][3];
          dot_products(keys, queries_ + h * width_, width_, sums);
          for (int i = 0; i < 3 * some; ++i)
            weights_[(h + i / 3) * kRoom + done + n + i % 3] = sums[i / 3][i % 3] * scale;
        });
      }
    }
  }

  void weigh(Index count) {
    for (Index h = 0; h < heads_; ++h) {
      float* const own = weights_ + h * kRoom;
      std::fill(own + count, own + round_up(count, kLanes), -INFINITY);
      const float peak = softmaxes_[h].split_peak = largest<Vec>(own, count);
      for (Index n = 0; n < count; n += kLanes) store(own + n, spec::fading(load(own + n) - peak));
    }
    in_tiles<6>(0, heads_, [&](Index h, auto some) {
      float masses[some] = {};
      for (Index n = 0; n < count; ++n) {
        for (int i = 0; i < some; ++i) masses[i] += weights_[(h + i) * kRoom + n];
      }
      for (int i = 0; i < some; ++i) softmaxes_[h + i].split_mass = masses[i];
    });
  }

  void mix(Index first, Index count) {
    std::fill_n(mixed_, heads_ * width_, 0.f);
    for (Index done = 0; done < count; done += kPanelKeys) {
      const Index size = std::min(kPanelKeys, count - done);
      fill_panel(a_.values, first + done, size, a_.keys, spec::kSplitKeys);
      in_tiles<6>(0, heads_, [&](Index h, auto some) {
        add_values<some>(weights_ + h * kRoom + done, size, mixed_ + h * width_);
      });
    }
  }

  template <int Heads>
  void add_values(const float* weights, Index count, float* mixed) const {
    const Index width = width_;
    for (Index k = 0; k < width; k += 2 * kLanes) {
      Vec sums[2 * Heads];
      const auto at = [&](int i) { return mixed + i / 2 * width + k + i % 2 * kLanes; };
      FNX_UNROLLED
      for (int i = 0; i < 2 * Heads; ++i) sums[i] = load(at(i));
      for (Index n = 0; n < count; ++n) {
        FNX_UNROLLED
        for (int i = 0; i < 2 * Heads; ++i) {
          const Vec value = load(panel_ + n * width + k + i % 2 * kLanes);
          sums[i] = fused(splat(weights[i / 2 * kRoom + n]), value, sums[i]);
        }
      }
      FNX_UNROLLED
      for (int i = 0; i < 2 * Heads; ++i) store(at(i), sums[i]);
    }
  }

  void merge() {
    for (Index h = 0; h < heads_; ++h) {
      Softmax& own = softmaxes_[h];
      const spec::Merge<Vec> merge(splat(own.peak), splat(own.split_peak));
      own.peak = merge.peak[0];
      own.mass = merge(splat(own.mass), splat(own.split_mass))[0];
      for (Index k = h * width_; k < (h + 1) * width_; k += kLanes)
        store(totals_ + k, merge(load(totals_ + k), load(mixed_ + k) + 0.f));
    }
  }

  const Attention& a_;
  const Attention::Keys keys_;
  const Index heads_, width_, first_head_;
  float *queries_, *totals_, *mixed_, *panel_, *weights_;
  Softmax* softmaxes_;
};

void attention(const Attention& a) {
  const Index tokens = a.batch * a.tokens,
              keys = std::min<Index>(a.positions[0] + a.tokens, (a.budget + 1) * a.block);
  parallel(tokens * a.key_heads, 2 * tokens * keys * a.heads * a.width,
           [&](Index task) { Attender(a, task / a.key_heads, task % a.key_heads).run(); });
}
