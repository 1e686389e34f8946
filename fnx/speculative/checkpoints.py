"""Going back to an earlier state of the same sequence."""

from typing import Any

import jax
import jax.numpy as jnp

from fnx.model import State


def checkpoint(state: State) -> State:
  """What `rollback` needs to return to this state.

  Copies all but the append-only caches, so its size does not grow with the context.

  It survives the donation of `state`. It is only good for `rollback`, on a descendant of `state`.
  """
  return jax.tree.map(jnp.copy, with_caches(state, None))


def rollback(state: State, saved: State) -> State:
  """The state as it was at `saved`. Cache rows written since then lie past its lengths."""
  return with_caches(checkpoint(saved), state)  # a copy, so that donating it does not spend `saved`


def with_caches(state_or_trail: Any, other: State | None) -> Any:
  layers = (
    layer.replace(mixer=layer.mixer.with_caches(other and other.layers[i].mixer))
    for i, layer in enumerate(state_or_trail.layers)
  )
  return state_or_trail.replace(layers=tuple(layers))
