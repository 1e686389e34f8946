"""Drawing tokens by the Gumbel-max trick, and their log-probabilities."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnx.ops.backend import Choice, find_backend
from fnx.ops.gradients import differentiable
from fnx.ops.shapes import check_shapes
from fnx.ops.tokenwise import tokenwise

LARGEST_LOGIT = 3e38
OF_EACH_TOKEN = 4  # the first fields of `Draws`
_LEAST_NORMAL = np.finfo(np.float32).tiny


class Draws(NamedTuple):
  """All that decides T tokens in each of B rows, in the order of `kernels/spec/draw.h`."""

  logits: Any  # [B, T, V]
  positions: Any  # [B, T]
  forced: Any  # [B, T], the only id that is allowed, or else -1
  drafts: Any  # [B, T, depth], ids that count as emitted too, or -1
  counts: Any  # [B, V], how often each id has been emitted
  in_prompt: Any  # [B, V], a mask
  bias: Any  # [B, V]
  repetition: Any  # [B, 2], the factors for a negative and for a positive logit
  frequency_penalty: Any  # [B], as are the next five
  presence_penalty: Any
  temperature: Any
  top_k: Any
  top_p: Any
  min_p: Any
  seed: Any  # [B, 2]


class Drawn(NamedTuple):
  tokens: Array  # [B, T]
  # How clearly each won, from 0 to 1: its probability once the noise is added. The target adds the
  # same noise as a drafter, so this predicts their agreement better than a plain probability.
  confidences: Array
  probabilities: Array | None  # [B, T, V], with which the draw picks each id


def draw(draws: Draws, *, with_probabilities: bool = False, backend: Choice = "auto") -> Drawn:
  """The order is bias, penalties, temperature, top-k, top-p, min-p. Ties go to the lower id."""
  batch, tokens, size = draws.logits.shape
  layout = Draws(
    logits=(np.float32, tokens, size),
    positions=(np.int32, tokens),
    forced=(np.int32, tokens),
    drafts=(np.int32, tokens, draws.drafts.shape[-1]),
    counts=(np.int32, size),
    in_prompt=(np.bool_, size),
    bias=(np.float32, size),
    repetition=(np.float32, 2),
    frequency_penalty=(np.float32,),
    presence_penalty=(np.float32,),
    temperature=(np.float32,),
    top_k=(np.int32,),
    top_p=(np.float32,),
    min_p=(np.float32,),
    seed=(np.uint32, 2),
  )
  arrays = []
  for array, (dtype, *shape) in zip(draws, layout, strict=True):
    check_shapes("sampling", (array, (batch, *shape)))
    arrays.append(jnp.asarray(array, dtype))
  return Drawn(*find_backend(backend).draw(Draws(*arrays), with_probabilities))


def log_probabilities(logits: Array, ids: Array, *, backend: Choice = "auto") -> Array:
  """Of ids [B, T, K] under logits [B, T, V]. An id outside the vocabulary gives NaN."""
  check_shapes("log-probabilities", (ids, (*logits.shape[:2], ids.shape[2])))
  rows = logits.reshape(-1, logits.shape[2]).astype(np.float32)
  own = ids.reshape(len(rows), -1).astype(np.int32)
  return differentiable("log_probabilities", backend)(rows, own).reshape(ids.shape)


def sampled_log_probabilities(draws: Draws, ids: Array, *, backend: Choice = "auto") -> Array:
  """Of ids [B, T], under the distributions that `draw` samples. It is -inf for one filtered out."""
  drawn: Any = draw(lax.stop_gradient(draws), with_probabilities=True, backend=backend)
  every_id = jnp.arange(draws.logits.shape[2])[None, None, None]
  counts = draws.counts[:, None] + (draws.drafts[..., None] == every_id).sum(2)
  of_rows = (jnp.repeat(x[:, None], ids.shape[1], 1) for x in draws[OF_EACH_TOKEN:])
  each = Draws(draws.logits, None, None, None, *of_rows)._replace(counts=counts, seed=None)

  def scores(one: Draws, probabilities: Array) -> Array:
    logits = steered(one.logits, one.counts, one)
    behind = logits - lax.stop_gradient(jnp.where(probabilities > 0, logits, -jnp.inf).max())
    temperature = jnp.where(one.temperature > 0, one.temperature, 1)
    return jnp.where(probabilities > 0, behind / temperature, -jnp.inf)

  kept = tokenwise(scores, each, drawn.probabilities, backend=backend)
  return log_probabilities(kept, ids[..., None], backend=backend)[..., 0]


def steered(logits: Array, counts: Array, one: Draws) -> Array:
  """One token's logits [V] after the bias and the penalties."""
  logits += one.bias
  factors = jnp.where(logits < 0, one.repetition[0], one.repetition[1])
  logits = _bounded(logits * jnp.where(one.in_prompt | (counts > 0), factors, 1))
  logits -= _bounded(counts * one.frequency_penalty)
  return _bounded(jnp.where(counts > 0, logits - one.presence_penalty, logits))


def _bounded(product: Array) -> Array:
  """It also keeps XLA from fusing a product with the sum after it."""
  return jnp.clip(product, -LARGEST_LOGIT, LARGEST_LOGIT)


def sampling_noise(
  seed: int | Array, position: Array | int, vocab_size: int, *, backend: Choice = "auto"
) -> Array:
  """Gumbel noise [V] for the token at `position`. `seed` is a request's, or its two words."""
  bits = random_bits(seed if np.ndim(seed) else seed_words(int(seed)), position, vocab_size)
  return tokenwise(gumbel, bits[None, None], backend=backend)[0, 0]


def seed_words(seed: int) -> np.ndarray:
  """The high one, and the low one."""
  return np.array(divmod(int(seed), 2**32), np.uint32)


def random_bits(seed: Any, position: Array | int, count: int, *streams: int) -> Array:
  """Each number of a stream is folded in too, for bits apart from those of the draw."""
  key = jax.random.wrap_key_data(seed, impl="threefry2x32")
  for number in (position, *streams):
    key = jax.random.fold_in(key, number)
  with jax.threefry_partitionable(True):  # an id's bits are then the same at any vocabulary size
    return jax.random.bits(key, (count,), jnp.uint32)


def uniform(bits: Array) -> Array:
  return lax.bitcast_convert_type(bits >> 9 | 0x3F800000, jnp.float32) - 1


def gumbel(bits: Array) -> Array:
  return -jnp.log(-jnp.log(jnp.maximum(uniform(bits), _LEAST_NORMAL)))
