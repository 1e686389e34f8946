"""The ops of docs/arithmetic.md, each for one token."""

import math

import numpy as np

from tests.twin.numbers import chain, exp, f32, fading, fma, in_runs, interleaved, log, sigmoid

WHOLE = 2**40


def integer_product(levels, scales, biases, x):
  """`scales` and `biases` have one for every 16 or 32 columns."""
  groups = x.reshape(-1, 16)
  per_peak = 2048 / np.abs(x).max()
  multiples = np.minimum(np.floor(np.abs(groups).max(1) * per_peak) + 1, 2048)
  rounded = np.rint(groups * (127 * per_peak / multiples)[:, None]) * multiples[:, None]
  rounded = rounded.astype(np.int64).reshape(scales.shape[1], -1)
  dots = (levels.reshape(*scales.shape, -1) * rounded).sum(-1)
  # Each span gives two terms, its bias's first.
  factors = np.stack([biases.T, scales.T], 1).reshape(-1, len(levels))
  sums = np.stack(np.broadcast_arrays(rounded.sum(1)[:, None], dots.T), 1).reshape(factors.shape)
  return in_runs(factors, sums, 2 * 512 // rounded.shape[1]) * (np.abs(x).max() / (127 * 2048))


def biased_product(weight, bias, x):
  return in_runs(weight.T, x[:, None], 512, bias)


def rms(x, epsilon):
  return 1 / np.sqrt(interleaved(x, x)[..., None] / x.shape[-1] + f32(epsilon))


def gated_mean(gates, x):
  return chain(sigmoid(gates), x) / len(x)


def convolution(taps, inputs):
  total = chain(taps, inputs)
  return total * sigmoid(total)


def delta_rule(memory, query, key, value, log_decay, beta):
  """`memory` is [key width, heads, value width]. Returns it anew, and the output."""
  decay = fading(log_decay)[:, None]
  delta = beta[:, None] * (value - decay * in_runs(key.T[..., None], memory, 32))
  memory = fma(key.T[..., None], delta, decay * memory)
  return memory, in_runs(query.T[..., None], memory, 32)


def scale_for(width):
  return f32(1 / math.sqrt(width))


def selected(queries, pooled, budget):
  scores = sum(np.maximum(interleaved(query, pooled), 0) for query in queries)
  return np.sort(np.argsort(-scores * scale_for(pooled.shape[1]), kind="stable")[:budget])


def attention(scores, values):
  """Both have an axis for the keys first."""
  values = np.concatenate([values, np.ones_like(values[..., :1])], -1)  # for the mass
  peak, total = f32(-np.inf), f32(0)
  for first in range(0, len(scores), 64):
    split = scores[first : first + 64, ..., None]
    own = in_runs(fading(split - split.max(0)), values[first : first + 64], 64)
    earlier, peak = peak, np.maximum(peak, split.max(0))
    total = fma(own, fading(split.max(0) - peak), total * fading(earlier - peak))
  return total[..., :-1] / total[..., -1:]


def masses(scores):
  return (exp(scores) * f32(WHOLE)).astype(np.int64)


def log_probabilities(logits):
  return (logits - logits.max()) - log(f32(masses(logits - logits.max()).sum()) / WHOLE)


def threefry(key, number):
  keys = np.array([*key, key[0] ^ key[1] ^ 0x1BD11BDA], np.uint32)
  x, y = keys[:1], np.atleast_1d(number).astype(np.uint32) + keys[1]
  for i, turn in enumerate(((13, 15, 26, 6, 17, 29, 16, 24) * 3)[:20]):
    x = x + y
    y = (y << turn | y >> 32 - turn) ^ x
    if i % 4 == 3:
      x, y = x + keys[(i // 4 + 1) % 3], y + keys[(i // 4 + 2) % 3] + np.uint32(i // 4 + 1)
  return x, y


def noise(seed, position, size):
  key = np.concatenate(threefry(divmod(seed, 2**32), position))
  bits = np.bitwise_xor(*threefry(key, np.arange(size)))
  return -log(-log(np.maximum(f32(bits >> 9) / 2**23, f32(2**-126))))


def steered(logits, bias, in_prompt, counts, repetition, frequency, presence):
  logits = logits + bias
  factors = np.where(logits < 0, f32(repetition), f32(1 / repetition))
  logits = np.where(in_prompt | (counts > 0), logits * factors, logits)
  return logits - f32(counts) * f32(frequency) - np.where(counts > 0, f32(presence), f32(0))


def draw(logits, position, seed, temperature, top_k, top_p, min_p):
  if not temperature:
    return logits.argmax()
  scores = (logits - logits.max()) / f32(temperature)
  ids = np.argsort(-scores, kind="stable")[: top_k or None]
  own = masses(scores[ids])
  wanted = max(math.ceil(float(f32(top_p)) * float(own.sum())), 1) if top_p < 1 else math.inf
  ids = np.sort(ids[(own.cumsum() - own < wanted) & (own > 0) & (exp(scores[ids]) >= f32(min_p))])
  return ids[(scores + noise(seed, position, len(logits)))[ids].argmax()]
