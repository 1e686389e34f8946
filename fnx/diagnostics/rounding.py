"""How far rounding alone moves the log-probabilities, measured on the weights themselves.

Beside the plain run go a few twins. Each rounds every module's output to a shorter mantissa, on a
grid of its own. They flip experts and blocks where a real engine might.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from fnx.diagnostics.samples import Sample
from fnx.diagnostics.stepping import Stepper
from fnx.engine import Engine
from fnx.memory.size_classes import capacity_for, power_of_two
from fnx.model import FlashNext
from fnx.programs.progress import token_bar

# Bits of mantissa. Long float32 sums in another order lose a few. Activations in blocks of 8-bit
# integers are a little noisier than in bfloat16.
PRECISIONS = {"float32": 19, "float16": 10, "bfloat16": 7, "int8": 6}
TWINS = 4
_EXACT = 23
_WIDTH = 32
_FEWEST_SLOTS = 32
_FLOOR = -30.0  # engines clamp or underflow below some such log-probability


class Deviations(NamedTuple):
  """From the plain run, at the positions whose logits a sample reports on."""

  positions: np.ndarray  # [N]
  theirs: np.ndarray  # [N], the root mean square over the reported tokens
  twins: np.ndarray  # [TWINS, N], the same


def deviations(engine: Engine, samples: Sequence[Sample], precision: str) -> Iterator[Deviations]:
  longest = max(len(sample.tokens) for sample in samples)
  most = max(len(row) for sample in samples for row in sample.top_logprobs)
  slots = max(power_of_two(most), _FEWEST_SLOTS)
  stepper = Stepper(engine, _look, capacity_for(longest), _WIDTH, batch=1 + TWINS)
  bits = np.array([_EXACT] + [PRECISIONS[precision]] * TWINS, np.uint32)
  grids = np.float32(2) ** (np.arange(1 + TWINS, dtype=np.float32) / (1 + TWINS))
  with token_bar("scoring", sum(len(sample.tokens) - 1 for sample in samples)) as bar:
    for sample in samples:
      fed = np.asarray(sample.tokens[:-1], np.int32)
      ids, theirs, is_given = _reported(sample, slots)
      stepper.restart()
      steps = [np.zeros((1 + TWINS, 0, slots))]
      for start in range(0, len(fed), _WIDTH):
        asked = ids[start : start + _WIDTH]
        steps.append(stepper.feed(fed[start : start + _WIDTH], asked, bits, grids))
        bar.update(min(_WIDTH, len(fed) - start))
      plain, *twins = np.concatenate(steps, axis=1)

      (positions,) = np.nonzero(is_given.any(1))
      errors = np.maximum([theirs, *twins], _FLOOR) - np.maximum(plain, _FLOOR)
      squares = np.where(is_given, errors**2, 0)[:, positions].sum(2) / is_given[positions].sum(1)
      yield Deviations(positions, np.sqrt(squares[0]), np.sqrt(squares[1:]))


def _reported(sample: Sample, slots: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Ids, values, and whether each is given, all [positions, slots]."""
  fed = len(sample.tokens) - 1
  shape = fed + -fed % _WIDTH, slots
  ids = np.zeros(shape, np.int32)
  values = np.zeros(shape)
  is_given = np.zeros(shape, bool)
  for position, row in enumerate(sample.top_logprobs, fed - len(sample.top_logprobs)):
    ids[position, : len(row)] = list(row)
    values[position, : len(row)] = list(row.values())
    is_given[position, : len(row)] = True
  return ids, values, is_given


def _look(
  model: FlashNext, run: Callable[..., Any], ids: jax.Array, bits: jax.Array, grids: jax.Array
) -> jax.Array:
  """Each row's log-probabilities of ids [T, K]."""

  def round_outputs(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    output = call(*args, **kwargs)
    if context.method_name not in ("__call__", "read_out"):
      return output
    values, *trail = output if isinstance(output, tuple) else (output,)
    if isinstance(values, jax.Array) and values.dtype == jnp.float32:
      values = _rounded(values, bits, grids)
    return (values, *trail) if trail else values

  with nn.intercept_methods(round_outputs):
    logits, _ = run()
  return jnp.take_along_axis(jax.nn.log_softmax(logits), ids[None], axis=2)


def _rounded(values: jax.Array, bits: jax.Array, grids: jax.Array) -> jax.Array:
  """Each row to its own number of bits. They are data, so one program serves every precision."""
  shape = -1, *[1] * (values.ndim - 1)
  unit = jnp.left_shift(np.uint32(1), _EXACT - bits).reshape(shape)
  grid = grids.reshape(shape)
  words = lax.bitcast_convert_type(values * grid, jnp.uint32)
  return lax.bitcast_convert_type((words + unit // 2) & ~(unit - 1), jnp.float32) / grid
