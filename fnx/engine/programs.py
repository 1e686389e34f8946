"""Compiled programs, kept by shape. Compiling ahead of the call keeps it out of the timings."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
from tqdm import tqdm

from fnx.model import FlashNext, Gather, Params, State, commit, forward, initial_state
from fnx.speculative import Decoder, Drafter

_SMALLEST_CAPACITY = 1024
_SMALLEST_WIDTH = 16


def capacity_for(tokens: int) -> int:
  """Powers of two, so the number of compilations is logarithmic in the context."""
  return max(_SMALLEST_CAPACITY, _power_of_two(tokens))


def width_for(tokens: int, chunk: int) -> int:
  """One width serves a whole prompt; its last piece is padded."""
  return min(chunk, max(_SMALLEST_WIDTH, _power_of_two(tokens)))


def _power_of_two(at_least: int) -> int:
  return 1 << (int(at_least) - 1).bit_length()


class Programs:
  """Each method takes the arguments of a first call, and returns the program for their shapes.

  A program that takes a state as its second argument consumes it.
  """

  def __init__(self, model: FlashNext, gather: Gather) -> None:
    self.compile_s = 0.0
    self._model, self._gather = model, gather
    self._compiled: dict[Hashable, tuple[Callable[..., Any], Callable[..., Any]]] = {}

  def start(self, drafter: Drafter | None, capacity: int, *args: Any) -> Callable[..., Any]:
    start = functools.partial(self._decoder(drafter).start, capacity=capacity)
    return self._get(("start", id(drafter), capacity), start, args, donate=())

  def prefill(self, drafter: Drafter | None, *args: Any) -> Callable[..., Any]:
    return self._get(("prefill", id(drafter)), self._decoder(drafter).prefill, args)

  def round(self, drafter: Drafter | None, depth: int, *args: Any) -> Callable[..., Any]:
    one_round = functools.partial(self._decoder(drafter).round, depth=depth)
    return self._get(("round", id(drafter), depth), one_round, args)

  def blank_state(self, capacity: int) -> Callable[..., Any]:
    blank = functools.partial(initial_state, self._model, 1, capacity)
    return self._get(("blank state", capacity), blank, (), donate=())

  def score(self, *args: Any) -> Callable[..., Any]:
    return self._get(("score",), self._score, args)

  def _score(
    self, params: Params, state: State, tokens: jax.Array, counts: jax.Array
  ) -> tuple[State, jax.Array]:
    logits, trail = forward(self._model, params, state, tokens, self._gather, counts=counts)
    return commit(state, trail, counts), logits

  def _decoder(self, drafter: Drafter | None) -> Decoder:
    return Decoder(self._model, self._gather, drafter)

  def _get(
    self, name: tuple[Any, ...], fn: Callable[..., Any], args: Any, donate: tuple[int, ...] = (1,)
  ) -> Callable[..., Any]:
    key = (name, tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(args)))
    if key not in self._compiled:
      began = time.perf_counter()
      with tqdm(desc=f"compiling {name[0]}", bar_format="{desc}...", leave=False, disable=None):
        # `fn` is kept because it holds the drafter, whose id must not pass to another.
        self._compiled[key] = jax.jit(fn, donate_argnums=donate).lower(*args).compile(), fn
      self.compile_s += time.perf_counter() - began
    return self._compiled[key][0]
