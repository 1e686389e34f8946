"""Feeding a sequence to a step function of the diagnostics' own, which looks inside the model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnx.engine import Engine
from fnx.model import FlashNext, Gather, Params, State, commit, initial_state, taps
from fnx.model.functions import run_trunk
from fnx.model.readings import Notes
from fnx.model.step import Step
from fnx.ple.hashing import with_blank_history
from fnx.programs.program import jit


def given_rows(rows: jax.Array) -> Gather:
  return lambda *_: (rows, jnp.ones(len(rows), bool))


class Stepper:
  """One sequence in each of `batch` rows. It compiles one program, for steps of `width` tokens.

  `look(model, run, *extras)` says what a step returns. `run(noting)` gives the step's logits, and
  the notes of `taps.apply`.
  """

  def __init__(
    self, engine: Engine, look: Callable[..., Any], capacity: int, width: int, batch: int = 1
  ) -> None:
    self._model = engine.model.unread
    self._weights = engine.weights
    self._start = jit(functools.partial(initial_state, self._model, batch, capacity))
    self._step = jit(functools.partial(_run_step, self._model, look), donate_argnums=1)
    self._width = width
    self.restart()

  def restart(self) -> None:
    self._state = self._start()
    self._history = with_blank_history(self._model.config, np.zeros(0, np.int32))

  def feed(self, tokens: np.ndarray, *extras: Any) -> Any:
    """Up to `width` more tokens. The result is on the host, and padded to the width."""
    known = np.concatenate([self._history, tokens])
    self._history = known[len(tokens) :]
    rows = self._weights.table.gather(known)
    inputs = pad(np.asarray(tokens, np.int32), self._width), pad(rows, self._width), len(tokens)
    arguments = self._weights.params, self._state, *inputs, extras
    self._state, seen = self._step(*arguments)
    return jax.device_get(seen)


def pad(rows: np.ndarray, width: int) -> np.ndarray:
  return np.pad(rows, [(0, width - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _run_step(
  model: FlashNext,
  look: Callable[..., Any],
  params: Params,
  state: State,
  tokens: jax.Array,
  rows: jax.Array,
  count: jax.Array,
  extras: tuple[Any, ...],
) -> tuple[State, Any]:
  tokens, rows, counts = (jnp.stack([x] * len(state.length)) for x in (tokens, rows, count))
  trails = []

  def run(noting: Any = False) -> tuple[jax.Array, Notes]:
    step = Step.of(model.config, state, tokens, given_rows(rows), counts)
    (logits, trail), notes = taps.apply(model, params, run_trunk, state, step, noting=noting)
    trails.append(trail)
    return logits, notes

  seen = look(model, run, *extras)
  return commit(state, trails[-1], counts), seen
