// The small ops that run most often.

// Reads an array as `interleaved_sum` wants it.
inline auto vectors_of(const float* x) {
  return [x](Index k, Index count) { return load_some(x + k, count); };
}

void rms_norm(const Streams& s, const float* offsets, float epsilon) {
  parallel(s.tokens, 8 * s.tokens * s.count * s.width, [&](Index token) {
    const Index width = s.width;
    for (Index stream = 0; stream < s.count; ++stream) {
      const Index start = (token * s.count + stream) * width;
      const float *x = s.x + start, *own = offsets + stream * width;
      float* const out = s.out + start;
      const float squares = interleaved_sum(width, vectors_of(x), vectors_of(x));
      const float scale = spec::inverse_rms(squares, width, epsilon);
      for (Index k = 0; k < width; ++k) out[k] = spec::normed(x[k], scale, own[k]);
    }
  });
}

void gated_mean(const Streams& s, const float* gates) {
  parallel(s.tokens, 8 * s.tokens * s.count * s.width, [&](Index token) {
    for (Index k = 0; k < s.width; k += kLanes) {
      const auto streams_of = [&](const float* array) {
        return [&, first = array + token * s.count * s.width + k](Index stream) {
          return load_some(first + stream * s.width, s.width - k);
        };
      };
      const Vec mean = spec::gated_mean<Vec>(s.count, streams_of(gates), streams_of(s.x));
      store_some(s.out + token * s.width + k, s.width - k, mean);
    }
  });
}

void causal_conv(const Convolution& c) {
  parallel(c.batch * c.tokens, 4 * c.batch * c.tokens * c.channels * c.width, [&](Index token) {
    std::vector<const float*> inputs(c.width);
    for (Index i = 0; i < c.width; ++i) inputs[i] = c.input(token, i);
    const Index channels = c.channels;
    for (Index k = 0; k < channels; k += kLanes) {
      const auto tap = [&](Index i) { return load_some(c.taps + i * channels + k, channels - k); };
      const auto input = [&](Index i) { return load_some(inputs[i] + k, channels - k); };
      store_some(c.out + token * channels + k, channels - k,
                 spec::convolved<Vec>(c.width, tap, input));
    }
  });
}
