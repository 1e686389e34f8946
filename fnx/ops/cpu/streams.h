// The two small ops that run most often. As loops over tokens they cost XLA more than their work.

// A short row is read through a zeroed vector, so its end is computed like the rest.
inline Vec load_some(const float* at, Index count) {
  if (count >= kLanes) return load(at);
  Vec some = {};
  std::memcpy(&some, at, 4 * count);
  return some;
}

inline void store_some(float* at, Index count, Vec value) {
  count >= kLanes ? store(at, value) : void(std::memcpy(at, &value, 4 * count));
}

inline Vec sigmoid(Vec x) {
  // exp(-x) is 2^n exp(r), with |r| <= ln(2) / 2. Adding kRounder leaves n in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;
  const Vec power = x < -87 ? splat(87) : x > 87 ? splat(-87) : -x;
  const Vec rounded = power * 1.44269504f + kRounder, n = rounded - kRounder;
  const Vec r = power - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = multiply_add(series, r, splat(term));
  return 1 / (1 + series * Vec((Words(rounded) + 127) << 23));
}

void rms_norm(const Streams& s, const float* offsets, float epsilon) {
  parallel(s.tokens, 8 * s.tokens * s.count * s.width, [&](Index token) {
    for (Index stream = 0; stream < s.count; ++stream) {
      const Index start = (token * s.count + stream) * s.width;
      Vec squares = {};
      for (Index k = 0; k < s.width; k += kLanes) {
        const Vec x = load_some(s.x + start + k, s.width - k);
        squares = multiply_add(x, x, squares);
      }
      const float scale = 1 / std::sqrt(total(squares) / s.width + epsilon);
      for (Index k = 0; k < s.width; ++k)
        s.out[start + k] = s.x[start + k] * scale * (1 + offsets[stream * s.width + k]);
    }
  });
}

void gated_mean(const Streams& s, const float* gates) {
  parallel(s.tokens, 8 * s.tokens * s.count * s.width, [&](Index token) {
    for (Index k = 0; k < s.width; k += kLanes) {
      Vec sum = {};
      for (Index stream = 0; stream < s.count; ++stream) {
        const Index at = (token * s.count + stream) * s.width + k;
        sum = multiply_add(sigmoid(load_some(gates + at, s.width - k)),
                           load_some(s.x + at, s.width - k), sum);
      }
      store_some(s.out + token * s.width + k, s.width - k, sum / float(s.count));
    }
  });
}
