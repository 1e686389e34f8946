"""The gated delta rule in XLA, for one batch row."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.delta import delta_of, recall, remember
from fnx.ops.xla.loops import pad_rows, put_row, row, sealed_loop, with_spare

_CHUNK = 32
_einsum = functools.partial(jnp.einsum, precision="highest")

Arrays = tuple[jax.Array, ...]


def advance(memory: jax.Array, writes: Arrays, start: jax.Array, stop: jax.Array) -> jax.Array:
  return _write(memory, tuple(map(with_spare, writes)), start, stop)


def advance_at_once(
  memory: jax.Array, writes: Arrays, start: jax.Array, stop: jax.Array
) -> jax.Array:
  t = jnp.arange(len(writes[0]))
  is_written = (t >= start) & (t < stop)
  keys, deltas, log_decays = (jnp.where(is_written, x.T, 0).T for x in writes)
  total = log_decays.sum(0)
  later = lax.cumsum(log_decays, reverse=True) - log_decays
  written = _einsum("THK,THD->HKD", keys * jnp.exp(later)[..., None], deltas)
  return jnp.exp(total)[:, None, None] * memory + written


def _write(memory: jax.Array, writes: Arrays, start: jax.Array | int, stop: jax.Array) -> jax.Array:
  """The forward pass and the commit both run this very loop, so they round alike."""
  return sealed_loop(start, stop, lambda t, memory: remember(memory, *row(writes, t)), memory)


def token_by_token(memory: jax.Array, *tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
  count = len(tokens[0])
  tokens = tuple(map(with_spare, tokens))
  _, keys, values, log_decays, _ = tokens

  def step(t: jax.Array, carry: Arrays) -> Arrays:
    memory, outputs, deltas = carry
    query, *others = row(tokens, t)
    deltas = put_row(deltas, t, delta_of(memory, *others))
    memory = _write(memory, (keys, deltas, log_decays), t, t + 1)
    return memory, put_row(outputs, t, recall(memory, query)), deltas

  blank = jnp.zeros_like(values)
  _, outputs, deltas = sealed_loop(0, count, step, (memory, blank, blank))
  return outputs[:count], deltas[:count]


def chunk_by_chunk(memory: jax.Array, *tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
  """Within a chunk the deltas solve one triangular system, so most of the work is matmuls."""
  count = len(tokens[0])
  width = min(_CHUNK, count)

  def split(x: jax.Array) -> jax.Array:  # [T, H, ...] -> [chunks, H, width, ...]
    return pad_rows(x, -count % width).reshape(-1, width, *x.shape[1:]).swapaxes(1, 2)

  def join(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2).reshape(-1, *tokens[2].shape[1:])[:count]

  queries, keys, values, log_decays, betas = map(split, tokens)
  elapsed = jnp.cumsum(log_decays, axis=-1)[..., None]
  between = jnp.exp(jnp.where(jnp.tri(width, dtype=bool), elapsed - elapsed.mT, -jnp.inf))
  overlap = betas[..., None] * between * _einsum("...TK,...SK->...TS", keys, keys)
  identity = jnp.broadcast_to(jnp.eye(width), overlap.shape)
  inverse = lax.linalg.triangular_solve(
    overlap, identity, left_side=True, lower=True, unit_diagonal=True
  )
  solver = inverse * betas[..., None, :]
  readout = between * _einsum("...TK,...SK->...TS", queries, keys)

  def step(memory: jax.Array, chunk: Arrays) -> tuple[jax.Array, Arrays]:
    queries, keys, values, elapsed, solver, readout = chunk
    recalled = jnp.exp(elapsed) * _einsum("HTK,HKD->HTD", keys, memory)
    deltas = _einsum("HTS,HSD->HTD", solver, values - recalled)
    outputs = jnp.exp(elapsed) * _einsum("HTK,HKD->HTD", queries, memory)
    outputs += _einsum("HTS,HSD->HTD", readout, deltas)
    total = elapsed[:, -1:]
    written = _einsum("HTK,HTD->HKD", keys * jnp.exp(total - elapsed), deltas)
    return jnp.exp(total) * memory + written, (outputs, deltas)

  chunks: Arrays = (queries, keys, values, elapsed, solver, readout)
  outputs, deltas = map(join, lax.scan(step, memory, chunks)[1])
  return outputs, deltas
