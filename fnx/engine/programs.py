"""Compiled programs, kept by shape. Compiling ahead of the call keeps it out of the timings."""

import ctypes
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from tqdm import tqdm

from fnx.engine.drafting import Drafting
from fnx.engine.recorder import Recorder
from fnx.engine.vision import ImageFeed, Tower
from fnx.errors import FnxError, one_line
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import power_of_two
from fnx.model import FlashNext, ImageTokens, Params, State, commit, forward
from fnx.ops import find_backend
from fnx.ops.backend import compiler_options
from fnx.ops.mapped import ExpertFiles, Reads
from fnx.ple.callback import RowSource, SourceGather
from fnx.speculative import Context, Cursor, Decoder, Emitted
from fnx.speculative.logprobs import Logprobs, log_probabilities
from fnx.speculative.mtp import DRAFT_VOCABULARY
from fnx.speculative.rounds import prefill_with_logits
from fnx.system import forks
from fnx.weights.tree import Weights, expert_files

_USUAL_TOP = 32


class Rows(NamedTuple):
  """All that the device holds for a batch, or for one of its rows."""

  context: Context
  cursor: Cursor
  sources: jax.Array  # [B], the number of each row's `RowSource`


class Scored(NamedTuple):
  logits: jax.Array  # [B, T, V]
  finite: jax.Array  # [B, T]

  @classmethod
  def of(cls, logits: jax.Array) -> "Scored":
    return cls(logits, jnp.isfinite(logits).all(-1))


class StepResult:
  """A step that the device may still be running. Later steps can be queued behind it."""

  def __init__(self, output: Any, seconds: float, experts: Sequence[ExpertFiles], before: Reads):
    self.output = output  # what no later step consumes
    self.seconds = seconds
    self.expert_reads = Reads()
    self._experts = experts
    self._reads_before: Reads | None = before

  def wait(self) -> Any:
    if self._reads_before is not None:
      began = time.perf_counter()
      jax.block_until_ready(self.output)
      self.seconds += time.perf_counter() - began
      self.expert_reads = _total_reads(self._experts) - self._reads_before
      self._reads_before = None
    return self.output

  def failure(self, position: int, source: RowSource) -> FnxError:
    """Why the logits at `position` of the row that reads from `source` are not finite."""
    causes = [("the n-gram table", source.error)]
    causes += [("the experts", files.error()) for files in self._experts]
    for what, cause in causes:
      if cause:
        error = FnxError(f"{what} could not be read: {one_line(cause)}")
        error.__cause__ = cause
        return error
    return FnxError(
      f"the logits at position {position} are not finite; the weights may hold NaN or infinity"
    )


class Programs:
  """Runs the model's steps, for a caller that holds the `turn`. A step consumes its state."""

  def __init__(self, model: FlashNext, weights: Weights) -> None:
    self.model = model
    self.backend = find_backend(model.backend)
    self.table = weights.table
    self.params = weights.params  # this and the table are for the requests that begin now
    self.compile_s = 0.0
    self.is_retired = False  # the engine has gone on to another model
    self.recorder: Recorder | None = None
    hides_reads = self.backend.name.startswith("cpu")  # a GPU would have to stop for the host twice
    self._gather = SourceGather(
      weights.config, weights.mesh, self.backend.host_function, hides_reads
    )
    self._experts = expert_files(weights.params)
    self._everywhere: Any = weights.mesh and NamedSharding(weights.mesh, PartitionSpec())
    self._lock = threading.RLock()
    self._compiled: dict[Hashable, tuple[Any, Any]] = {}
    self.tower = Tower(model, weights)

  def __len__(self) -> int:
    return len(self._compiled)

  @property
  def turn(self) -> AbstractContextManager[Any]:
    """Threads take turns."""
    forks.check_jax_runs()
    return self._lock

  def new_source(self) -> RowSource:
    return self._gather.open(self.table)

  def new_feed(self, prompt: Encoded) -> ImageFeed:
    return ImageFeed(self.tower, self._run_whole, prompt)

  def numbers(self, sources: Sequence[RowSource]) -> jax.Array:
    numbers = np.array([source.number for source in sources], np.int32)
    return self._on_every_device(numbers) if self._everywhere else jax.device_put(numbers)

  def start(self, decoder: Decoder, capacity: int, batch: int = 1) -> Context:
    start = functools.partial(decoder.start, batch, capacity)
    return self._call(("start", _identity(decoder.drafter), batch, capacity), start)

  def prefill(
    self,
    drafting: Drafting,
    context: Context,
    tokens: np.ndarray,
    counts: np.ndarray,
    source: RowSource,
    all_logits: bool,
    images: ImageTokens | None,
  ) -> tuple[Context, StepResult]:
    """The result's output is a `Scored`, of every token or of the last."""
    name = "prefill", _identity(drafting.decoder.drafter), all_logits
    step = functools.partial(prefill_step, drafting.decoder, self._gather, all_logits)
    arguments = drafting.params, context, tokens, counts, self.numbers([source]), images
    (context, _), result = self._enqueue(name, step, *arguments, donate=1)
    result.wait()
    return context, result

  def begin(self, context: Context, cursor: Cursor) -> tuple[Cursor, StepResult]:
    """Draws the first token. The result's output is an `Emitted`."""
    step = functools.partial(Decoder.begin, backend=self.model.backend)
    arguments = context.logits, context.state.length, cursor
    (cursor, _), result = self._enqueue(("sampling",), step, *arguments)
    result.wait()
    return cursor, result

  def round(self, drafting: Drafting, rows: Rows, depth: int) -> tuple[Rows, StepResult]:
    """It does not wait. The result's output is an `Emitted`."""
    decoder = drafting.decoder
    name = "round", _identity(decoder.drafter), _identity(decoder.strategy), depth
    step = functools.partial(round_step, decoder, self._gather, depth)
    (context, cursor, _), result = self._enqueue(name, step, drafting.params, *rows, donate=1)
    return Rows(context, cursor, rows.sources), result

  def score(
    self,
    params: Params,
    state: State,
    tokens: np.ndarray,
    counts: np.ndarray,
    sources: Sequence[RowSource],
    images: ImageTokens | None,
  ) -> tuple[State, StepResult]:
    """The result's output is a `Scored`."""

    def score_step(
      params: Params, state: State, tokens: Any, counts: Any, sources: Any, images: Any
    ) -> Any:
      gather = functools.partial(self._gather, sources)
      logits, trail = forward(
        self.model, params, state, tokens, gather, counts=counts, images=images
      )
      return commit(state, trail, counts), Scored.of(logits)

    arguments = params, state, tokens, counts, self.numbers(sources), images
    (state, _), result = self._enqueue(("score",), score_step, *arguments, donate=1)
    result.wait()
    return state, result

  def logprobs(self, logits: jax.Array, tokens: Any, top: int) -> Logprobs:
    """With at least `top` alternatives. It does not wait."""
    top = min(max(power_of_two(top), _USUAL_TOP) if top > 1 else 1, logits.shape[2])
    step = functools.partial(log_probabilities, top=top)
    return self._enqueue(("log-probabilities", top), step, logits, tokens, output=lambda x: x)[0]

  def write_row(self, rows: Rows, row: Rows, index: int) -> Rows:
    """In place. Zeros fill up a row of a smaller capacity, so nothing of the last one stays."""

    def write(rows: Rows, row: Rows, index: jax.Array) -> Rows:
      def write_array(array: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, fitted(part, (1, *array.shape[1:])), index, 0)

      return jax.tree.map(write_array, rows, row)

    return self._call(
      ("join", jax.tree.structure(row)), write, rows, row, np.int32(index), donate=0
    )

  def read_row(self, rows: Rows, index: int) -> Rows:
    def read(rows: Rows, index: jax.Array) -> Rows:
      return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, index, 1), rows)

    return self._call(("row", jax.tree.structure(rows)), read, rows, np.int32(index))

  def silence(self, cursor: Cursor, index: int) -> Cursor:
    """That row emits nothing from now on, and reads no row of the table."""
    arguments = cursor.remaining, np.int32(index)
    remaining = self._call(("leave",), lambda counts, index: counts.at[index].set(0), *arguments)
    return cursor.replace(remaining=remaining)

  def _call(self, *arguments: Any, donate: int | None = None) -> Any:
    return self._run_whole(*arguments, donate=donate).output

  def _run_whole(self, *arguments: Any, donate: int | None = None) -> StepResult:
    _, result = self._enqueue(*arguments, donate=donate, output=lambda x: x)
    result.wait()
    return result

  def _enqueue(
    self,
    name: tuple[Any, ...],
    function: Callable[..., Any],
    *arguments: Any,
    donate: int | None = None,
    output: Callable[[Any], Any] = lambda outputs: outputs[-1],
  ) -> tuple[Any, StepResult]:
    """Returns all the function's outputs. `output` picks those that the result waits for."""
    if self._everywhere:
      arguments = jax.tree.map(self._on_every_device, arguments)
    # Of an engine's parameters, only the draft vocabulary's shape can vary.
    varying = [each.get(DRAFT_VOCABULARY) if isinstance(each, dict) else each for each in arguments]
    key = name, tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(varying))
    if key not in self._compiled:
      self._compiled[key] = self._compile(name[0], function, arguments, donate)
    program, jitted = self._compiled[key]
    if self.recorder:
      self.recorder.before()
    reads_before = _total_reads(self._experts)
    began = time.perf_counter()
    outputs = jitted(*arguments)  # it finds `program`, and has the faster path
    result = StepResult(output(outputs), time.perf_counter() - began, self._experts, reads_before)
    if self.recorder:
      result.wait()
      self.recorder.after(program.memory_analysis().temp_size_in_bytes, outputs)
    return outputs, result

  def _compile(
    self, name: str, function: Callable[..., Any], arguments: Any, donate: int | None
  ) -> tuple[Any, Any]:
    """The jitted function is kept too, since it holds the objects whose ids may be in the key."""
    began = time.perf_counter()
    with tqdm(desc=f"compiling {name}", bar_format="{desc}...", leave=False, disable=None):
      jitted = jax.jit(
        function,
        donate_argnums=donate,
        out_shardings=self._everywhere,
        compiler_options=compiler_options(self.backend, name == "round"),
      )
      program = jitted.lower(*arguments).compile()
    _return_freed_memory()
    self.compile_s += time.perf_counter() - began
    return program, jitted

  def _on_every_device(self, leaf: Any) -> jax.Array:
    """All but the weights is replicated. Every process holds the same value already."""
    if isinstance(getattr(leaf, "sharding", None), NamedSharding):
      return leaf
    return jax.make_array_from_callback(leaf.shape, self._everywhere, lambda _: np.array(leaf))


def prefill_step(
  decoder: Decoder,
  gather: SourceGather,
  all_logits: bool,
  params: Params,
  context: Context,
  tokens: jax.Array,
  counts: jax.Array,
  sources: jax.Array,
  images: ImageTokens | None = None,
) -> tuple[Context, Scored]:
  bound = dataclasses.replace(decoder, gather=functools.partial(gather, sources))
  if all_logits:
    context, logits = prefill_with_logits(bound, params, context, tokens, counts, images)
    return context, Scored.of(logits)
  context = bound.prefill(params, context, tokens, counts, images)
  return context, Scored.of(context.logits[:, None])


def round_step(
  decoder: Decoder,
  gather: SourceGather,
  depth: int,
  params: Params,
  context: Context,
  cursor: Cursor,
  sources: jax.Array,
) -> tuple[Context, Cursor, Emitted]:
  bound = dataclasses.replace(decoder, gather=functools.partial(gather, sources))
  return bound.round(params, context, cursor, depth)


def context_shapes(decoder: Decoder, batch: int, capacity: int) -> Context:
  return jax.eval_shape(functools.partial(decoder.start, batch, capacity))


def fitted(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  """Cut, or padded with zeros, at the end of each axis."""
  padding = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
  return lax.pad(array, jnp.zeros((), array.dtype), padding)


def _total_reads(experts: Sequence[ExpertFiles]) -> Reads:
  return sum((files.reads for files in experts), Reads())


def _return_freed_memory() -> None:
  """glibc would keep the hundreds of megabytes that the compiler has just freed."""
  if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
    trim(0)


def _identity(part: object) -> Hashable:
  """Equal drafters and strategies share programs. A researcher's own need not be hashable."""
  try:
    hash(part)
  except TypeError:
    return id(part)
  return part
