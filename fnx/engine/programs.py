"""An engine's programs, kept by shape. Compiling ahead of the call keeps it out of the timings."""

import copy
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fnx.engine import steps
from fnx.engine.drafting import Drafting
from fnx.engine.expert_meter import ExpertMeter
from fnx.engine.part_watch import PartWatch
from fnx.engine.readers import Readers, Reading
from fnx.engine.recorder import Recorder
from fnx.engine.steps import DRAFTER, Fed, Rows
from fnx.engine.vision import ImageFeed, Tower
from fnx.errors import FnxError, one_line
from fnx.gain import Choice
from fnx.gain.resting import Backlog
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import power_of_two
from fnx.model import FlashNext, Params, Parts
from fnx.model.parts import PARTS
from fnx.ops import find_backend
from fnx.ops.backend import compiler_options
from fnx.ops.mapped import Reads, files_of
from fnx.ops.skeletons import identity, split
from fnx.ple.callback import RowSource, SourceGather
from fnx.programs.program import Program
from fnx.speculative import Context, Cursor, Decoder, Emitted
from fnx.speculative.logprobs import Logprobs, log_probabilities
from fnx.speculative.mtp import SHORTLIST
from fnx.system import forks
from fnx.weights.tree import Weights

_USUAL_TOP = 32
_VARYING = SHORTLIST, DRAFTER  # an engine's other parameters keep their shapes


class StepResult:
  """A step that the device may still be running. Later steps can be queued behind it."""

  def __init__(self, output: Any, seconds: float, experts: ExpertMeter, before: Reads):
    self.output = output
    self.seconds = seconds
    self.expert_reads = Reads()
    self.readings: list[Reading] = []
    self._experts = experts
    self._reads_before: Reads | None = before

  def wait(self) -> Self:
    if self._reads_before is not None:
      began = time.perf_counter()
      with self._experts.explaining_a_full_card():
        jax.block_until_ready(self.output)
      self.seconds += time.perf_counter() - began
      self.expert_reads = self._experts.take_since(self._reads_before)
      self._reads_before = None
    return self

  def split(self) -> tuple[Any, Self]:
    """Takes the first of a pair of outputs away, since a later step will consume it."""
    state, self.output = self.output
    return state, self

  def failure(self, position: int, source: RowSource) -> FnxError:
    """Why the logits at `position` of the row that reads from `source` are not finite."""
    causes = [("the n-gram table", source.error)]
    causes += [("the experts", files.error()) for files in self._experts.files]
    for what, cause in causes:
      if cause:
        error = FnxError(f"{what} could not be read: {one_line(cause)}")
        error.__cause__ = cause
        return error
    return FnxError(
      f"the logits at position {position} are not finite; the weights may hold NaN or infinity"
    )


class Programs:
  """Runs the model's steps, which consume their state. To queue one, hold the `turn`."""

  def __init__(self, model: FlashNext, weights: Weights, earlier: "Programs | None" = None) -> None:
    self.request_ids: Iterator[int] = earlier.request_ids if earlier else itertools.count()
    self.tower = Tower(model, weights)
    self.readers = Readers(model, self.tower)
    self.model = self.readers.model
    self.watch = PartWatch(model)
    self.backend = find_backend(model.backend)
    self.runs_ahead = self.backend.is_remote  # a GPU would idle while the host reads tokens
    self.table = weights.table
    self.compilations = 0
    self.compile_s = 0.0
    self.is_retired = False  # the engine has gone on to another model
    self.recorder: Recorder | None = None
    self.round_widths: set[int] = set()  # for which a round has been compiled
    self.round_s: dict[Hashable, float] = {}  # the time of the latest round of each kind
    self._gather = SourceGather.of(weights.config, weights.mesh, self.backend)
    self._experts = ExpertMeter(files_of(weights.params))
    for files in self._experts.files:
      files.open_for(self.backend, weights.dtype)
    self.streams_experts = self.backend.is_remote and bool(self._experts.files)
    self._everywhere: Any = weights.mesh and NamedSharding(weights.mesh, PartitionSpec())
    self._lock: AbstractContextManager[Any] = threading.RLock()
    # The functions are kept too, since they hold the objects whose ids may be in the keys.
    self._compiled: dict[Hashable, tuple[Program, Callable[..., Any]]] = {}
    self._is_rehearsal = False
    self.use(weights.params, model.parts)

  def use(self, params: Params, parts: Parts) -> None:
    """Of the form that it was made for. They and the table are for the requests that begin now."""
    own = {name: self.placed(np.asarray(array)) for name, array in parts.params.items()}
    self.parts = parts
    self.params = {**params, PARTS: own} if own else params

  def rehearsal(self) -> Self:
    """A twin for any thread, whose steps compile these programs and return only shapes."""
    twin = copy.copy(self)
    twin._is_rehearsal = True
    twin._lock = nullcontext()
    return twin

  @property
  def turn(self) -> AbstractContextManager[Any]:
    """Threads take turns."""
    forks.check_jax_runs()
    return self._lock

  @property
  def may_loop(self) -> bool:
    """Whether a call may run more than one round. Several processes would disagree on how many."""
    return not (self.runs_ahead or self.readers or self.recorder) and jax.process_count() == 1

  def new_feed(self, prompt: Encoded) -> ImageFeed:
    return ImageFeed(self.tower, self.run, prompt)

  def numbers(self, sources: Sequence[RowSource]) -> jax.Array:
    return self.placed(np.array([source.number for source in sources], np.int32))

  def placed(self, array: np.ndarray) -> jax.Array:
    """A copy on the devices."""
    if self._everywhere:
      return self._on_every_device(array)
    return jax.device_put(array, may_alias=False)

  def start(self, decoder: Decoder, params: Params, capacity: int, batch: int = 1) -> Context:
    own = {name: params[name] for name in (PARTS, DRAFTER) if name in params}
    return self.run("start", partial(steps.start_step, decoder, batch, capacity), own).output

  def prefill(
    self, drafting: Drafting, context: Context, fed: Fed, sources: jax.Array, all_logits: bool
  ) -> tuple[Context, StepResult]:
    """The result's output is a `Scored`, of every token or of the last."""
    step = partial(steps.prefill_step, drafting.decoder, self._gather, all_logits)
    return self.run("prefill", step, drafting.params, context, fed, sources, donate=1).split()

  def begin(self, context: Context, cursor: Cursor) -> tuple[Cursor, StepResult]:
    """Draws the first token. The result's output is an `Emitted`."""
    step = partial(Decoder.begin, Decoder(self.model))
    return self.run("sampling", step, context.logits, context.state.length, cursor).split()

  def rounds(
    self, drafting: Drafting, rows: Rows, choice: Choice, most: int = 1
  ) -> tuple[Rows, StepResult]:
    """It does not wait. The result's output is a `Ran`."""
    decoder, params = drafting.of_a_round(choice)
    context = rows.context if decoder.drafter else rows.context.replace(memory=None)
    self.watch.note_round(choice.depth)
    step = partial(steps.rounds_step, decoder, self._gather, choice.depth)
    arguments = params, context, rows.cursor, rows.sources, choice.offer, np.int32(most)
    (context, cursor), result = self._enqueue("round", step, *arguments, donate=1).split()
    self.round_widths.add(len(rows.sources))
    context = context if decoder.drafter else context.replace(memory=rows.context.memory)
    return Rows(context, cursor, rows.sources), result

  def catch_up(self, drafting: Drafting, rows: Rows, backlog: Backlog) -> tuple[Rows, StepResult]:
    step = partial(steps.catch_up_step, drafting.decoder)
    arguments = drafting.source, rows.context.memory, backlog
    result = self.run("the head's backlog", step, *arguments, donate=1)
    return rows._replace(context=rows.context.replace(memory=result.output)), result

  def logprobs(self, logits: Any, tokens: Any, top: int) -> Logprobs:
    """With at least `top` alternatives. It does not wait."""
    step = partial(log_probabilities, self.backend, min(top_for(top), logits.shape[2]))
    return self._enqueue("log-probabilities", step, logits, tokens).output

  def about_draws(
    self, emitted: Emitted, before: Cursor, after: Context, top: int | None, of_sampler: bool
  ) -> tuple[Logprobs | None, jax.Array | None]:
    """The model's log-probabilities and the sampler's, if they are wanted. It does not wait."""
    listed = None if top is None else self.logprobs(emitted.logits, emitted.tokens, top)
    if not of_sampler:
      return listed, None
    step = partial(steps.sampled_step, self.backend)
    arguments = before.sampler, after.state.length, emitted
    return listed, self._enqueue("the draws' chances", step, *arguments).output

  def write_row(self, rows: Rows, row: Rows, index: int) -> Rows:
    """In place."""
    return self.run("join", partial(steps.write_row), rows, row, np.int32(index), donate=0).output

  def read_row(self, rows: Rows, index: int) -> Rows:
    return self.run("row", partial(steps.read_row), rows, np.int32(index)).output

  def run(
    self, label: str, step: partial[Any], *arguments: Any, donate: int | None = None
  ) -> StepResult:
    with self.turn:
      return self._enqueue(label, step, *arguments, donate=donate).wait()

  def _enqueue(
    self, label: str, step: partial[Any], *arguments: Any, donate: int | None = None
  ) -> StepResult:
    """What the `step` is given already is fixed in its program."""
    if self._everywhere:
      arguments = jax.tree.map(self._on_every_device, arguments)
    varying = [[*map(x.get, _VARYING)] if isinstance(x, dict) else x for x in arguments]
    leaves, structure = jax.tree.flatten(varying)
    key = label, *map(_fixed, step.args), structure, *((x.shape, x.dtype) for x in leaves)
    if key not in self._compiled:
      self._compiled[key] = self._compile(label, step, arguments, donate), step
    program, _ = self._compiled[key]
    if self._is_rehearsal:
      return StepResult(program.output_shapes, 0.0, ExpertMeter([]), Reads())
    if self.recorder:
      self.recorder.account()
    reads_before = self._experts.total
    self.readers.collected = []
    began = time.perf_counter()
    with self._experts.explaining_a_full_card():
      outputs = program(*arguments)
    result = StepResult(outputs, time.perf_counter() - began, self._experts, reads_before)
    if self.readers:
      result.wait()
      jax.effects_barrier()
      result.readings = self.readers.collected
    if self.recorder:
      result.wait()
      self.recorder.after(program.scratch_bytes, outputs)
    return result

  def _compile(
    self, name: str, function: Callable[..., Any], arguments: Any, donate: int | None
  ) -> Program:
    began = time.perf_counter()
    if self.watch.has_changed():
      raise FnxError(
        "a part computes something else than when this engine began to run it; leave what it closes"
        " over alone while requests run, and draw random numbers from a seed"
      )
    options = compiler_options(self.backend, name == "round")
    donated = () if donate is None else (donate,)
    is_awaited = not self._is_rehearsal
    program = Program(name, function, arguments, options, donated, self._everywhere, is_awaited)
    if not program.was_in_memory:
      self.compilations += 1
      self.compile_s += time.perf_counter() - began
    return program

  def _on_every_device(self, leaf: Any) -> Any:
    """All but the weights is replicated. Every process holds the same value already."""
    if isinstance(getattr(leaf, "sharding", None), NamedSharding):
      return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
      return leaf.update(sharding=self._everywhere)
    return jax.make_array_from_callback(leaf.shape, self._everywhere, lambda _: np.array(leaf))


def top_for(top: int) -> int:
  """The number of alternatives that a program finds, when `top` are asked for."""
  return max(power_of_two(top), _USUAL_TOP) if top > 1 else 1


def context_shapes(decoder: Decoder, batch: int, capacity: int) -> Context:
  return jax.eval_shape(partial(decoder.start, batch, capacity))


def _fixed(value: Any) -> Hashable:
  """Drafters share programs if they differ at most in their arrays."""
  is_decoder = isinstance(value, Decoder)
  return (split(value.drafter)[1], identity(value.strategy)) if is_decoder else value
