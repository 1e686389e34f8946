// The norm, the gated mean of the streams, and the convolution.
#pragma once

#include "elementary.h"

namespace fnx::spec {

// `squares` is the `interleaved_sum` of x times x.
FNX_INLINE float inverse_rms(float squares, Index width, float epsilon) {
  return 1 / Lanes<float>::root(squares / float(width) + epsilon);
}

template <class V>
FNX_INLINE V normed(V x, float inverse_rms, V offset) {
  return x * inverse_rms * (1.f + offset);
}

template <class V, class Gate, class Stream>
FNX_INLINE V gated_mean(Index count, const Gate& gate, const Stream& x) {
  V sum = {};
  for (Index s = 0; s < count; ++s) sum = fused(sigmoid(gate(s)), x(s), sum);
  return sum / float(count);
}

// The oldest input comes first. SiLU follows.
template <class V, class Tap, class Input>
FNX_INLINE V convolved(Index width, const Tap& tap, const Input& input) {
  V sum = {};
  for (Index i = 0; i < width; ++i) sum = fused(tap(i), input(i), sum);
  return sum * sigmoid(sum);
}

}  // namespace fnx::spec
