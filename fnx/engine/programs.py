"""Compiled programs, kept by shape. Compiling ahead of the call keeps it out of the timings."""

import collections
import ctypes
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from fnx.engine.recorder import Recorder
from fnx.model import FlashNext, Params, State, commit, forward
from fnx.ops import Backend, find_backend
from fnx.ops.mapped import ExpertFiles, Reads
from fnx.ple import HostGather, Prefetcher, Table
from fnx.speculative import Context, Cursor, Decoder
from fnx.speculative.mtp import DRAFT_VOCABULARY
from fnx.weights.tree import Weights, expert_files

RowSources = dict[int, Prefetcher]  # by batch row


def padded(tokens: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
  """Tokens [1, width] and their count [1]."""
  return np.pad(tokens, (0, width - len(tokens)))[None], np.array([len(tokens)], np.int32)


@dataclasses.dataclass(frozen=True)
class Ran:
  outputs: Any
  seconds: float
  errors: dict[int, Exception]  # of the table, by batch row
  expert_reads: Reads
  expert_files: Sequence[ExpertFiles]


@dataclasses.dataclass(eq=False)
class Queued:
  """A step that the device may still be running. Later steps can take its outputs already."""

  outputs: Any
  seconds: float  # that the host has spent on it
  scratch_bytes: Callable[[], int]
  ran: Ran | None = None


class SingleGather(HostGather):
  """Each program gathers once and uses the rows, so a pure callback runs exactly once too.

  An effect would make JAX dispatch every call in Python, at a cost for each parameter.
  """

  def __init__(self, table: Table, mesh: Mesh | None, backend: Backend) -> None:
    super().__init__(table, mesh)
    self._host_function = backend.host_function(self._on_host)

  def _callback(self, results: Any, *arguments: jax.Array) -> Any:
    return self._host_function(results, *arguments)


class Programs:
  """Runs the model's steps. The context or state that a step is given is consumed."""

  def __init__(self, model: FlashNext, weights: Weights) -> None:
    mesh = weights.mesh
    self.model = model
    self.backend = find_backend(model.backend)
    self.gather = SingleGather(weights.table, mesh, self.backend)
    self._expert_files = expert_files(weights.params)
    self._everywhere: Any = mesh and NamedSharding(mesh, PartitionSpec())
    self.compile_s = 0.0
    self.recorder: Recorder | None = None
    self.turn = threading.RLock()  # threads take turns, because they share the gather's books
    self._compiled: dict[Hashable, tuple[Any, Any]] = {}
    self._queue: collections.deque[Queued] = collections.deque()
    self._reads_so_far = Reads()

  def __len__(self) -> int:
    return len(self._compiled)

  def start(self, decoder: Decoder, capacity: int) -> Context:
    start = functools.partial(decoder.start, 1, capacity)
    return self._run(("start", _identity(decoder.drafter), capacity), start, donate=()).outputs

  def grow(self, decoder: Decoder, context: Context, capacity: int) -> Context:
    """Pads the caches with zeros, on the device."""

    def grown(context: Context) -> Context:
      shapes = jax.eval_shape(functools.partial(decoder.start, len(context.logits), capacity))
      return jax.tree.map(_padded_to, context, shapes)

    return self._run(
      ("growth", _identity(decoder.drafter), capacity), grown, context, donate=()
    ).outputs

  def prefill(
    self, decoder: Decoder, params: Params, context: Context, *piece: np.ndarray, rows: Prefetcher
  ) -> Ran:
    name = "prefill", _identity(decoder.drafter)
    return self._run(name, decoder.prefill, params, context, *piece, rows={0: rows})

  def begin(self, context: Context, cursor: Cursor) -> Ran:
    arguments = context.logits, context.state.length, cursor
    begin = functools.partial(Decoder.begin, backend=self.model.backend)
    return self._run(("sampling",), begin, *arguments, donate=())

  def round(
    self,
    decoder: Decoder,
    params: Params,
    context: Context,
    cursor: Cursor,
    depth: int,
    rows: RowSources,
  ) -> Queued:
    """It does not wait; `finish` does."""
    name = "round", _identity(decoder.drafter), _identity(decoder.strategy), depth
    one_round = functools.partial(decoder.round, depth=depth)
    return self._enqueue(name, one_round, params, context, cursor, rows=rows)

  def finish(self, step: Queued | None = None) -> None:
    """Waits for the steps up to this one, or for all, and gives each its `ran`."""
    with self.turn:
      while self._queue and not (step and step.ran):
        queued = self._queue.popleft()
        began = time.perf_counter()
        # The next step may have consumed the first output, which is the context.
        jax.block_until_ready(queued.outputs[1:] if self._queue else queued.outputs)
        seconds = queued.seconds + time.perf_counter() - began
        if self.recorder:
          self.recorder.after(queued.scratch_bytes(), _length(queued.outputs))
        before = self._reads_so_far
        self._reads_so_far = self._expert_reads()
        reads = self._reads_so_far - before
        errors = dict(self.gather.errors)
        queued.ran = Ran(queued.outputs, seconds, errors, reads, self._expert_files)
      if not self._queue:
        self.gather.prefetchers = {}

  def score(self, params: Params, state: State, *piece: np.ndarray, rows: Prefetcher) -> Ran:
    return self._run(("score",), self._score, params, state, *piece, rows={0: rows})

  def _score(
    self, params: Params, state: State, tokens: jax.Array, counts: jax.Array
  ) -> tuple[State, jax.Array]:
    logits, trail = forward(self.model, params, state, tokens, self.gather, counts=counts)
    return commit(state, trail, counts), logits

  def _on_every_device(self, leaf: Any) -> jax.Array:
    """All but the weights is replicated. Every process holds the same value already."""
    if isinstance(getattr(leaf, "sharding", None), NamedSharding):
      return leaf
    return jax.make_array_from_callback(leaf.shape, self._everywhere, lambda _: np.array(leaf))

  def _run(self, *args: Any, **options: Any) -> Ran:
    with self.turn:
      self.finish()
      step = self._enqueue(*args, **options)
      self.finish()
    assert step.ran
    return step.ran

  def _enqueue(
    self,
    name: tuple[Any, ...],
    fn: Callable[..., Any],
    *args: Any,
    donate: tuple[int, ...] = (1,),
    rows: RowSources | None = None,
  ) -> Queued:
    if self._everywhere:
      args = jax.tree.map(self._on_every_device, args)
    # Of an engine's parameters, only the draft vocabulary's shape can vary.
    varying = [arg.get(DRAFT_VOCABULARY) if isinstance(arg, dict) else arg for arg in args]
    key = name, tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(varying))
    with self.turn:
      if key not in self._compiled:
        began = time.perf_counter()
        with tqdm(desc=f"compiling {name[0]}", bar_format="{desc}...", leave=False, disable=None):
          jitted = jax.jit(
            fn,
            donate_argnums=donate,
            out_shardings=self._everywhere,
            compiler_options=_compiler_options(self.backend, name[0] == "round"),
          )
          # It also keeps `fn`, which holds the objects whose ids may be in the key.
          self._compiled[key] = jitted.lower(*args).compile(), jitted
        _return_freed_memory()
        self.compile_s += time.perf_counter() - began
      if self.gather.prefetchers != (rows or {}):  # queued steps share them
        self.finish()
      if not self._queue:
        self.gather.prefetchers = rows or {}
        self.gather.errors.clear()
        self._reads_so_far = self._expert_reads()
      if self.recorder:
        self.recorder.before()
      program, jitted = self._compiled[key]
      began = time.perf_counter()
      outputs = jitted(*args)  # it finds `program`, and has the faster path
      seconds = time.perf_counter() - began
      step = Queued(outputs, seconds, lambda: program.memory_analysis().temp_size_in_bytes)
      self._queue.append(step)
      return step

  def _expert_reads(self) -> Reads:
    return sum((files.reads for files in self._expert_files), Reads())


@functools.cache
def _compiler_options(backend: Backend, is_round: bool) -> dict[str, Any]:
  options = backend.compiler_options(is_round)
  try:
    jax.jit(lambda: None).lower().compile(options)
  except jax.errors.JaxRuntimeError:  # XLA's options come and go
    logging.getLogger("fnx").warning("XLA refuses one of the options %s, so none is set.", options)
    return {}
  return options


def _return_freed_memory() -> None:
  """glibc would keep the hundreds of megabytes that the compiler has just freed."""
  if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
    trim(0)


def _padded_to(x: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
  return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, wanted.shape, strict=True)])


def _length(outputs: Any) -> int:
  """Of the longest sequence among a step's outputs."""
  parts = jax.tree.leaves(outputs, is_leaf=lambda part: isinstance(part, State))
  return max((int(np.max(np.asarray(p.length))) for p in parts if isinstance(p, State)), default=0)


def _identity(part: object) -> Hashable:
  """Equal drafters and strategies share programs. A researcher's own need not be hashable."""
  try:
    hash(part)
  except TypeError:
    return id(part)
  return part
