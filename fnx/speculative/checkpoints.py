"""Going back to an earlier state of the same sequence."""

from typing import Any

import jax
import jax.numpy as jnp

from fnx.model import State
from fnx.model.state import KINDS


def checkpoint(state: State) -> State:
  """Copies all but the append-only caches, so its size does not grow with the context.

  It survives the donation of `state`. It is only good for `rollback`, on a descendant of `state`.
  """

  def copy(part: Any) -> Any:
    return part.checkpoint() if _is_of_a_mixer(part) else jnp.copy(part)

  return jax.tree.map(copy, state, is_leaf=_is_of_a_mixer)


def rollback(state: State, saved: State) -> State:
  """The state as it was at `saved`. Cache rows written since then lie past its lengths."""

  def restore(now: Any, then: Any) -> Any:
    # Copies again, so that donating the result does not spend the checkpoint.
    return now.restored(then) if _is_of_a_mixer(now) else jnp.copy(then)

  return jax.tree.map(restore, state, saved, is_leaf=_is_of_a_mixer)


def _is_of_a_mixer(part: Any) -> bool:
  return isinstance(part, KINDS)
