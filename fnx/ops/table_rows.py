"""A step's rows of the n-gram table, which the host may still be reading as the model begins."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class ReadyRows(NamedTuple):
  values: jax.Array  # [B, T, PLE layers, ple_embed_dim]
  succeeded: jax.Array  # [B]

  def once_begun(self, tokens: jax.Array) -> jax.Array:
    return tokens

  def after(self, work: jax.Array) -> "ReadyRows":
    return self


class PendingRows:
  """XLA orders work only by its data, so both methods tie some to the host's."""

  def __init__(self, begun: jax.Array, wait: Callable[[jax.Array], tuple[Any, Any]]) -> None:
    self._begun = begun  # a count, from the call that began the read
    self._wait = wait
    self._ready: ReadyRows | None = None

  def once_begun(self, tokens: jax.Array) -> jax.Array:
    """The same tokens, which no work can use before the read has begun."""
    return tokens + (self._begun < 0)

  def after(self, work: jax.Array) -> ReadyRows:
    """The first call waits for the rows, once `work` is done."""
    self._ready = self._ready or ReadyRows(*self._wait(work.ravel()[:1].astype(np.float32)))
    return self._ready


TableRows = ReadyRows | PendingRows


def as_rows(gathered: tuple[jax.Array, jax.Array] | PendingRows) -> TableRows:
  return gathered if isinstance(gathered, PendingRows) else ReadyRows(*gathered)
