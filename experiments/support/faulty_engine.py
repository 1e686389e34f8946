"""A small serving engine over fnx's pure functions, into which faults can be planted.

It has what real engines get wrong: chunked prefill, drafts with a rollback, a prefix cache, slots
that are reused, and rows that decode together. All of that runs on the host, around one program.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from fnx.diagnostics import Sample
from fnx.diagnostics.probes import Request
from fnx.diagnostics.stepping import given_rows, pad
from fnx.memory.size_classes import capacity_for
from fnx.model import FlashNext, Params, State, commit, forward, initial_state
from fnx.ple import Table
from fnx.weights import Weights

TOP = 20
_WIDTH = 8
_DRAFTS = 3


def _first(value: Any, *_: Any) -> Any:
  return value


def _gather(table: Table, history: np.ndarray, tokens: np.ndarray, is_verify: bool) -> np.ndarray:
  return table.gather(np.concatenate([history, tokens]))


@dataclasses.dataclass(frozen=True)
class Fault:
  """Each hook's default is the right behaviour."""

  model: Callable[[FlashNext], FlashNext] = _first
  rows: Callable[[Table, np.ndarray, np.ndarray, bool], np.ndarray] = _gather
  before_step: Callable[[State, bool], State] = _first  # and whether it verifies drafts
  rolled_back: Callable[[State, State], State] = _first  # and the state with every draft kept
  restored: Callable[[State], State] = _first
  started: Callable[[State, State], State] = _first  # and what the slot's last request left
  batched: Callable[[State, State], State] = _first  # and the first row's
  slack: float = 0.0  # by which a draft may trail the drawn token in log-probability, and be kept


class FaultyEngine:
  """A `Server` for the probes."""

  def __init__(self, weights: Weights, fault: Fault, context: int) -> None:
    self._weights = weights
    self._fault = fault
    self._model = fault.model(FlashNext(weights.config, weights.dtype))
    self._blank = self._left_behind = initial_state(self._model, 1, capacity_for(context))
    self._cached: list[int] = []  # the last request's tokens

  def __call__(self, requests: Sequence[Request]) -> list[Sample]:
    """The requests take rounds in turn."""
    rows = [_Row(list(request.prompt), self._prefill(request.prompt[:-1])) for request in requests]
    running = [self._decode(*pair) for pair in zip(rows, requests, strict=True)]
    while running:
      for row in rows[1:]:
        row.state = self._fault.batched(row.state, rows[0].state)
      running = [each for each in running if next(each, False)]
    self._cached = rows[-1].tokens
    self._left_behind = rows[-1].state
    starts = (None if each.temperature else len(each.prompt) for each in requests)
    return [Sample(x.tokens, x.top, greedy_from=at) for x, at in zip(rows, starts, strict=True)]

  def _prefill(self, tokens: list[int]) -> State:
    """A prefix that the last request shares is computed again, and then passes as restored."""
    shared = sum(itertools.takewhile(bool, map(operator.eq, tokens, self._cached)))
    if shared < _WIDTH:
      return self._feed(self._fault.started(self._blank, self._left_behind), tokens)
    restored = self._fault.restored(self._feed(self._blank, tokens[:shared]))
    return self._feed(restored, tokens[shared:])

  def _feed(self, state: State, tokens: list[int]) -> State:
    for start in range(0, len(tokens), _WIDTH):
      piece = tokens[start : start + _WIDTH]
      state = self._step(state, piece, is_verify=False)[1](len(piece))
    return state

  def _step(
    self, state: State, tokens: list[int], is_verify: bool
  ) -> tuple[np.ndarray, Callable[[int], State]]:
    """The log-probabilities, and the state as a function of how many tokens are kept."""
    state = self._fault.before_step(state, is_verify)
    ids = np.array(tokens, np.int32)
    rows = self._fault.rows(self._weights.table, np.asarray(state.history[0]), ids, is_verify)
    inputs = pad(ids, _WIDTH)[None], pad(rows, _WIDTH)[None]
    logits, trail = _forward(self._model, self._weights.params, state, *inputs)
    logprobs = log_softmax(np.asarray(logits, np.float64)[0, : len(ids)], axis=1)
    return logprobs, functools.partial(_commit, state, trail)

  def _decode(self, row: "_Row", request: Request) -> Iterator[bool]:
    generator = np.random.default_rng(request.seed)
    while (remaining := request.max_tokens - len(row.top)) > 0:
      drafts = _look_up(row.tokens)[: remaining - 1]
      logprobs, keeping = self._step(row.state, [row.tokens[-1], *drafts], is_verify=True)
      kept = 0
      for own, draft in zip(logprobs, [*drafts, None], strict=True):
        token = int(np.argmax(own + request.temperature * generator.gumbel(size=len(own))))
        if draft is not None and abs(own[token] - own[draft]) < self._fault.slack:
          token = draft
        row.tokens.append(token)
        row.top.append({int(x): float(own[x]) for x in (*np.argsort(-own)[:TOP], token)})
        kept += 1
        if token != draft:
          break
      row.state = self._fault.rolled_back(keeping(kept), keeping(len(logprobs)))
      yield True


@dataclasses.dataclass
class _Row:
  tokens: list[int]
  state: State  # before the last token
  top: list[dict[int, float]] = dataclasses.field(default_factory=list)


def _look_up(tokens: list[int]) -> list[int]:
  """What followed the last token when it last occurred, or else the sequence's start."""
  earlier = [i for i, token in enumerate(tokens[:-1]) if token == tokens[-1]]
  start = earlier[-1] + 1 if earlier else 0
  return tokens[start : start + _DRAFTS]


@functools.partial(jax.jit, static_argnums=0)
def _forward(
  model: FlashNext, params: Params, state: State, tokens: jax.Array, rows: jax.Array
) -> Any:
  return forward(model, params, state, tokens, given_rows(jnp.asarray(rows)))


_commit = jax.jit(commit)
