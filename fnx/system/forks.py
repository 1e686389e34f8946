"""A forked child has its parent's objects, but none of its threads."""

import os
import sys
import weakref
from typing import Protocol

from fnx.errors import FnxError


class Renewable(Protocol):
  def _renew_after_fork(self) -> None:
    """Replaces the threads, locks and unfinished work that stayed with the parent."""


_renewables: "weakref.WeakSet[Renewable]" = weakref.WeakSet()
_has_lost_jax = False


def renew_in_children(owner: Renewable) -> None:
  _renewables.add(owner)


def check_jax_runs() -> None:
  """JAX would wait for ever for its threads."""
  if _has_lost_jax:
    raise FnxError(
      "this process was forked after JAX had started, so it cannot run a model;"
      ' start it with multiprocessing.get_context("spawn") instead'
    )


def _note_in_parent() -> None:
  global _jax_had_started
  bridge = sys.modules.get("jax._src.xla_bridge")
  _jax_had_started = bool(bridge and bridge.backends_are_initialized())


def _renew_in_child() -> None:
  global _has_lost_jax
  _has_lost_jax = _jax_had_started
  for owner in list(_renewables):
    owner._renew_after_fork()


_jax_had_started = False
os.register_at_fork(before=_note_in_parent, after_in_child=_renew_in_child)
