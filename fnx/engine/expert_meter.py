"""Charging an engine's steps with what they read of mapped experts."""

import contextlib
from collections.abc import Iterator, Sequence

import humanize
import jax

from fnx.errors import FnxError
from fnx.ops.mapped import ExpertFiles, Reads


class ExpertMeter:
  def __init__(self, files: Sequence[ExpertFiles]) -> None:
    self.files = files
    self._charged = Reads()

  @property
  def total(self) -> Reads:
    return sum((each.reads for each in self.files), Reads())

  def take_since(self, before: Reads) -> Reads:
    """A card's steps are queued before the last has ended, and nothing may count twice."""
    start = before.later(self._charged)
    self._charged = self.total
    return self._charged - start

  @contextlib.contextmanager
  def explaining_a_full_card(self) -> Iterator[None]:
    try:
      yield
    except jax.errors.JaxRuntimeError as error:
      cached = sum(each.cache_bytes for each in self.files if each.caches)
      if not cached or "RESOURCE_EXHAUSTED" not in str(error):
        raise
      raise FnxError(
        f"the card is full, and its cache of experts holds {humanize.naturalsize(cached)};"
        " load the model with a larger context, or with fewer expert_cache_bytes"
      ) from error
