"""Drives the compiled programs through one request, on token ids that were already checked."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from tqdm import tqdm

from fnx.engine.generation import Generation
from fnx.engine.programs import Programs, capacity_for, width_for
from fnx.errors import FnxError, one_line
from fnx.model import FlashNext
from fnx.ple import Counters, HostGather
from fnx.speculative import Drafter, Sampling
from fnx.weights import Weights

_QUIET_S = 5  # work that ends sooner shows no progress bar


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  prompt: np.ndarray
  max_tokens: int
  sampling: Sampling
  stops: np.ndarray  # [V], a mask
  drafter: Drafter | None
  depth: int
  chunk: int


class Runner:
  """Requests from several threads take turns."""

  def __init__(self, model: FlashNext, weights: Weights) -> None:
    self._params, self._vocab_size = weights.params, weights.config.vocab_size
    self._gather = HostGather(weights.table)
    self._programs = Programs(model, self._gather)
    self._turn = threading.RLock()

  def generate(
    self, request: Request, on_tokens: Callable[[list[int]], None] | None = None
  ) -> Generation:
    with self._turn:
      return self._generate(request, on_tokens)

  def score(self, tokens: np.ndarray, chunk: int) -> np.ndarray:
    out = np.empty((len(tokens), self._vocab_size), np.float32)
    width = width_for(len(tokens), chunk)
    with self._turn:
      state = self._programs.blank_state(capacity_for(len(tokens)))()
      program = self._programs.score(self._params, state, *_piece(tokens, 0, width))
      for start, piece, counts in _pieces(tokens, width, "scoring"):
        state, logits = self._run(program, Counters(), state, piece, counts)
        out[start : start + width] = real = logits[0, : counts[0]]
        if not (finite := np.isfinite(real).all(-1)).all():
          self._fail(start + int(np.argmin(finite)))
    return out

  def _generate(
    self, request: Request, on_tokens: Callable[[list[int]], None] | None
  ) -> Generation:
    programs, prompt, drafter = self._programs, request.prompt, request.drafter
    compiled_before, counters = programs.compile_s, Counters()
    settings = request.sampling, request.stops[None], np.array([request.max_tokens], np.int32)
    capacity = capacity_for(len(prompt) + request.max_tokens)
    decoding = programs.start(drafter, capacity, *settings)(*settings)
    width = width_for(len(prompt), request.chunk)
    example = (*_piece(prompt, 0, width), np.array([True]))
    prefill = programs.prefill(drafter, self._params, decoding, *example)
    if request.max_tokens > 1:
      one_round = programs.round(drafter, request.depth, self._params, decoding)
    compile_s = programs.compile_s - compiled_before

    tokens: list[int] = []

    def step(program: Callable[..., Any], *args: np.ndarray) -> tuple[float, int]:
      """Returns the seconds spent, the caller's own left out, and the drafts verified."""
      nonlocal decoding
      began = time.perf_counter()
      decoding, emitted = self._run(program, counters, decoding, *args)
      seconds = time.perf_counter() - began
      new = emitted.tokens[0, : emitted.count[0]].tolist()
      tokens.extend(new)
      if new and on_tokens:
        on_tokens(new)
      if emitted.failed[0]:
        self._fail(len(prompt) + len(tokens) - 1)
      return seconds, int(emitted.drafted[0])

    prefill_s = sum(
      step(prefill, piece, counts, np.array([start + width >= len(prompt)]))[0]
      for start, piece, counts in _pieces(prompt, width, "prefill")
    )
    rounds = []
    with _progress("decoding", request.max_tokens, hidden=on_tokens is not None) as bar:
      while len(tokens) < request.max_tokens and not request.stops[tokens[-1]]:
        rounds.append(step(one_round))
        bar.update(len(tokens) - bar.n)

    return Generation(
      tokens=tokens,
      text=None,
      finish_reason="stop" if request.stops[tokens[-1]] else "length",
      rounds=len(rounds),
      drafted=sum(drafted for _, drafted in rounds),
      accepted=len(tokens) - 1 - len(rounds),
      **dataclasses.asdict(counters),
      compile_s=compile_s,
      prefill_s=prefill_s,
      decode_s=float(sum(seconds for seconds, _ in rounds)),
    )

  def _run(
    self, program: Callable[..., Any], counters: Counters, state: Any, *args: np.ndarray
  ) -> tuple[Any, Any]:
    self._gather.counters, self._gather.error = counters, None
    state, outputs = jax.block_until_ready(program(self._params, state, *args))
    return state, jax.device_get(outputs)

  def _fail(self, position: int) -> NoReturn:
    if error := self._gather.error:
      raise FnxError(f"the n-gram table could not be read: {one_line(error)}") from error
    raise FnxError(
      f"the logits at position {position} are not finite; the weights may hold NaN or infinity"
    )


def _piece(tokens: np.ndarray, start: int, width: int) -> tuple[np.ndarray, np.ndarray]:
  real = tokens[start : start + width]
  return np.pad(real, (0, width - len(real)))[None], np.array([len(real)], np.int32)


def _pieces(
  tokens: np.ndarray, width: int, label: str
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
  with _progress(label, len(tokens)) as bar:
    for start in range(0, len(tokens), width):
      piece, counts = _piece(tokens, start, width)
      yield start, piece, counts
      bar.update(int(counts[0]))


def _progress(label: str, total: int, hidden: bool = False) -> tqdm:
  return tqdm(desc=label, total=total, unit="token", delay=_QUIET_S, leave=False, disable=hidden)
