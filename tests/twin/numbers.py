"""docs/arithmetic.md in NumPy, which shares no code with fnx: the sums and the functions."""

import math

import ml_dtypes
import numpy as np

f32 = np.float32
HIGH, LOW = 0.693359375, -2.12194440e-4
TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F  # 2^168 / (2 pi)


def fma(a, b, c):
  """Rounding the float64 sum to odd keeps the second rounding right."""
  product, c = f32(a).astype(float) * f32(b), f32(c).astype(float)
  total = product + c
  part = total - product
  error = (product - (total - part)) + (c - part)
  is_even = np.asarray(total).view(np.int64) % 2 == 0
  odd = np.nextafter(total, np.copysign(np.inf, error))
  return f32(np.where(is_even & (np.abs(error) > 0), odd, total))


def bfloat16(x):
  return x.astype(ml_dtypes.bfloat16).astype(f32)


def chain(a, b):
  """Over the first axis."""
  total = f32(0)
  for x, y in zip(a, b, strict=True):
    total = fma(x, y, total)
  return total


def interleaved(a, b=1):
  """Over the last axis."""
  both = np.array(np.broadcast_arrays(a, b), f32)
  both = np.pad(both, [(0, 0)] * (both.ndim - 1) + [(0, -both.shape[-1] % 16)])
  sums = chain(*np.moveaxis(both.reshape(*both.shape[:-1], -1, 16), -2, 1))
  for half in (8, 4, 2, 1):
    sums = sums[..., :half] + sums[..., half:]
  return sums[..., 0] + f32(0)


def in_runs(a, b, run, total=0):
  """Over the first axis."""
  a, b = np.broadcast_arrays(a, b)
  for first in range(0, len(a), run):
    total = f32(total) + chain(a[first : first + run], b[first : first + run])
  return total


def polynomial(x, *coefficients):
  total = coefficients[-1]
  for coefficient in coefficients[-2::-1]:
    total = fma(total, x, coefficient)
  return total


def exp(x):
  inside = np.clip(x, -88, 89)
  n = fma(inside, 1.44269504, 1.5 * 2**23) - f32(1.5 * 2**23)
  r = fma(n, -LOW, fma(n, -HIGH, inside))
  series = polynomial(r, *(1 / math.factorial(i) for i in range(8)))
  scaled = np.ldexp(series, n.astype(np.int32))
  return np.select([x < f32(-87.3), x > f32(88.72283)], [f32(0), f32(np.inf)], scaled)


def fading(x):
  return np.where(x < -64, f32(0), exp(x))


def sigmoid(x):
  return 1 / (1 + exp(-x))


def log(x):
  """For a positive and finite x."""
  mantissa, n = np.frexp(x)
  is_low = mantissa < f32(math.sqrt(0.5))
  f, n = np.where(is_low, 2 * mantissa, mantissa) - 1, n - is_low
  s = f / (2 + f)
  rest = s * s * polynomial(s * s, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
  return fma(n, HIGH, fma(n, LOW, fma(s, rest - f, f)))


def log1p(x):
  u = 1 + x
  return log(u) + (x - (u - 1)) / u


def tanh(x):
  a = np.abs(x)
  series = polynomial(a * a, -0.33333328, 0.13332757, -0.05384935, 0.02099087, -0.0060887127)
  return np.copysign(np.where(a < 0.625, fma(a * (a * a), series, a), 1 - 2 / (exp(a + a) + 1)), x)


def erfc(x):
  a = np.abs(x)
  t = 2 / (2 + a)
  first = 0.51079136, 0.6871609, 0.5589439, 0.14574486, -0.17206115
  others = -0.10297075, 0.09793379, 0.04610416, -0.07035027, 0.015436648
  g = t * polynomial(t - 0.5, *first, *others)
  tail = np.where(a > 9, f32(0), exp(-(a * a)) * fma(-fma(a, a, -(a * a)), g, g))
  return np.where(x < 0, 2 - tail, tail)


def erf(x):
  a = np.abs(x)
  first = 1.1283791, -0.37612626, 0.112835824, -0.026853692
  near = a * polynomial(a * a, *first, 0.005188099, -0.0008008189, 7.847259e-05)
  return np.copysign(np.where(a < 1, near, 1 - erfc(a)), x)


@np.vectorize(otypes=[f32])
def _sine(r, quarters):
  r = float(r)
  if r >= 0.75:
    mantissa, exponent = math.frexp(r)
    turns = int(mantissa * 2**24) * (TURNS >> 128 - exponent) % 2**64
    nearest = (turns + 2**61) >> 62
    r, quarters = float(turns - (nearest << 62)) * (2 * math.pi / 2**64), quarters + nearest
  series = 1.0
  for i in range(12 - quarters % 2, 0, -2):
    series = 1 - series * (r * r / (i * (i + 1)))
  return (series if quarters % 2 else r * series) * (-1 if quarters & 2 else 1)


def sin(x):
  return _sine(np.abs(x), 2 * np.signbit(x))


def cos(x):
  return _sine(np.abs(x), 1)
