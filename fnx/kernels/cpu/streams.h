// The small ops that run most often. As loops over tokens they cost XLA more than their work.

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

// Then SiLU.
void causal_conv(const Convolution& c) {
  const Index held = (c.width - 1) * c.dilation;
  parallel(c.batch * c.tokens, 4 * c.batch * c.tokens * c.channels * c.width, [&](Index token) {
    const auto input = [&](Index tap) {
      const Index back = held - tap * c.dilation, t = token % c.tokens;
      return t >= back ? c.x + (token - back) * c.channels
                       : c.window + ((token / c.tokens + 1) * held + t - back) * c.channels;
    };
    float* const out = c.out + token * c.channels;
    for (Index tap = 0; tap < c.width; ++tap) {
      const float *x = input(tap), *factors = c.taps + tap * c.channels;
      for (Index k = 0; k < c.channels; ++k) out[k] = (tap ? out[k] : 0) + factors[k] * x[k];
    }
    for (Index k = 0; k < c.channels; k += kLanes) {
      const Vec sum = load_some(out + k, c.channels - k);
      store_some(out + k, c.channels - k, sum * sigmoid(sum));
    }
  });
}
