// The two small ops that run most often. As loops over tokens they cost XLA more than their work.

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
