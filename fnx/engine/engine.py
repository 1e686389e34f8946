"""The engine: one model, its compiled programs, and its prefix checkpoints."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from fnx.engine import prefix_store, speculation
from fnx.engine.adaptive import DepthChooser
from fnx.engine.batch import Batch
from fnx.engine.generation import Generation
from fnx.engine.pieces import Pieces
from fnx.engine.planning import plan
from fnx.engine.prefill import Setup
from fnx.engine.prefix_cache import NO_DRAFTER, PrefixCache
from fnx.engine.programs import Programs
from fnx.engine.progress import token_bar
from fnx.engine.recorder import Recorder
from fnx.engine.requests import Intake, Prompt
from fnx.engine.ticket import failure
from fnx.errors import FnxError, check_integer
from fnx.memory import Trace
from fnx.memory.size_classes import capacity_for, width_for
from fnx.model import FlashNext
from fnx.ops import resolve_backend
from fnx.ple import Prefetcher, Table, TableOptions
from fnx.ple.hashing import HASH_SETTINGS
from fnx.speculative import Decoder, Drafter, Strategy, with_draft_vocabulary
from fnx.text.tokenizer import Tokenizer
from fnx.weights import Checkpoint, Weights, save
from fnx.weights.sharding import make_mesh

CHUNK = 512
PREFIX_GRID = 2048
SCORE_CHUNK = 64  # a step's logits are [chunk, V]

Folder = str | os.PathLike[str]
DraftVocab = int | Sequence[int] | np.ndarray | None


def load(
  path_or_hub_id: Folder | Checkpoint | None = None,
  *,
  prefix_budget: int = 0,
  prefix_grid: int = PREFIX_GRID,
  table_options: TableOptions | None = None,
  backend: str = "auto",
  mesh: int | Mesh | None = None,
  context: int = 1,
  device_bytes: int | None = None,
  weights: str = "auto",
  **options: Any,
) -> "Engine":
  """Opens a folder, a GGUF file, a Hugging Face id, or with no argument the bundled model.

  `fnx.weights.Checkpoint` explains the `options`, such as `dtype`. A model that cannot fit with
  `context` tokens is refused before it is loaded; `device_bytes` overrides the device's size.
  `weights` says whether routed experts are "resident" or "mapped", read in place from their files.
  "auto" maps them on the CPU if the run would not fit otherwise. It changes no bit.
  """
  given = path_or_hub_id
  if isinstance(given, Checkpoint) and options:
    raise FnxError(f"give {min(options)} to the Checkpoint, which is open already")
  checkpoint = given if isinstance(given, Checkpoint) else Checkpoint(given, **options)
  devices = make_mesh(mesh)
  backend = resolve_backend(backend)
  planned = plan(
    checkpoint,
    context,
    mesh=devices.size if devices else 1,
    device_bytes=device_bytes,
    table_options=table_options,
    weights=weights,
  )
  planned.check()
  # The plan may be for one token, so where the size is the machine's, loading keeps a margin too.
  if planned.mapped or device_bytes:
    weights = "mapped" if planned.mapped else "resident"
  loaded = checkpoint.load(mesh=devices, table_options=table_options, weights=weights)
  return Engine(loaded, prefix_budget=prefix_budget, prefix_grid=prefix_grid, backend=backend)


class Engine:
  """Runs `weights`. With a `prefix_budget`, in bytes, requests resume from saved prefixes."""

  def __init__(
    self,
    weights: Weights,
    *,
    prefix_budget: int = 0,
    prefix_grid: int = PREFIX_GRID,
    backend: str = "auto",
  ) -> None:
    self.weights = weights
    self.config = weights.config
    self._backend = resolve_backend(backend)
    self.model = FlashNext(weights.config, weights.dtype, backend=self._backend)
    self.prefixes = PrefixCache(prefix_budget, prefix_grid)
    self._intake = Intake(weights)
    self._programs = Programs(self.model, weights)
    self._choosers: dict[tuple[str, str, int], DepthChooser] = {}
    self._warned_of_missing_head = False

  @property
  def tokenizer(self) -> Tokenizer | None:
    return self._intake.tokenizer

  @property
  def compilations(self) -> int:
    """The number of programs compiled so far."""
    return len(self._programs)

  @contextlib.contextmanager
  def record_memory(self) -> Iterator[Trace]:
    """A trace of the device buffers that the calls inside the `with` allocate and release."""
    self._programs.finish()
    self._programs.recorder = recorder = Recorder()
    try:
      yield recorder.trace
      recorder.before()
    finally:
      self._programs.recorder = None

  def use_table(self, table: Table) -> None:
    """Later requests read `table`. Nothing is compiled again, and saved prefixes are dropped."""
    if not all(getattr(table.config, name) == getattr(self.config, name) for name in HASH_SETTINGS):
      raise FnxError("this table belongs to a model with another hash or row width")
    with self._programs.turn:
      self._programs.finish()
      self.weights = dataclasses.replace(self.weights, table=table)
      self._programs.gather.table = table
      self._intake.weights = self.weights
      self.prefixes.clear()

  def encode(self, prompt: Prompt, *, chat: bool = False) -> np.ndarray:
    """The prompt as checked token ids [T]. With `chat`, text becomes one user message."""
    return self._intake.encode(prompt, chat=chat)

  def generate(
    self,
    prompt: Prompt,
    max_tokens: int = 64,
    depth: int = 3,
    temperature: float | None = None,
    seed: int = 0,
    *,
    drafter: str | Drafter | None = "mtp",
    rollback: str | Strategy = "trail",
    adaptive: bool = False,
    draft_vocab: DraftVocab = None,
    chunk: int = CHUNK,
    on_tokens: Callable[[list[int]], None] | None = None,
    **settings: Any,
  ) -> Generation:
    """Runs one request. `batch` explains the keywords, and `Batch.submit` takes the `settings`."""
    batch = self.batch(
      1,
      drafter=drafter if depth else None,
      rollback=rollback if depth else "trail",
      adaptive=adaptive,
      draft_vocab=draft_vocab,
      chunk=chunk,
    )
    bars: list[tqdm] = []

    def show_progress(tokens: list[int]) -> None:
      # The bar starts with the first round's tokens, so that compiling does not count as a wait.
      if not bars and len(ticket.tokens) > 1:
        bars.append(token_bar("decoding", max_tokens))
      for bar in bars:
        bar.update(len(ticket.tokens) - bar.n)

    watch = on_tokens or show_progress
    ticket = batch.submit(prompt, max_tokens, depth, temperature, seed, on_tokens=watch, **settings)
    try:
      return ticket.result()
    finally:
      for bar in bars:
        bar.close()

  def batch(
    self,
    width: int = 8,
    *,
    drafter: str | Drafter | None = "mtp",
    rollback: str | Strategy = "trail",
    adaptive: bool = False,
    draft_vocab: DraftVocab = None,
    chunk: int = CHUNK,
  ) -> Batch:
    """Room for `width` requests at once. The keywords change the speed, and never a token.

    `adaptive` makes a request's depth an upper limit. `draft_vocab` is the ids that the head may
    draft, or a count of the lowest ids. `chunk` is the most tokens in a prefill step.
    """
    check_integer("width", width, 1)
    check_integer("chunk", chunk, 1)
    if adaptive and self.weights.mesh and jax.process_count() > 1:
      raise FnxError("adaptive depth follows timings, on which several processes would disagree")
    name, chosen = speculation.choose_drafter(self.model, drafter)
    strategy = speculation.choose_strategy(rollback)
    params = self.weights.params
    if isinstance(draft_vocab, int | np.integer):
      check_integer("draft_vocab", draft_vocab, 1, self.config.vocab_size)
      draft_vocab = np.arange(draft_vocab)
    if draft_vocab is not None and chosen:
      params = with_draft_vocabulary(params, np.asarray(draft_vocab))
    if isinstance(drafter, str) and name != drafter and not self._warned_of_missing_head:
      self._warned_of_missing_head = True
      speculation.warn_of_missing_head(name)

    decoder = Decoder(self.model, self._programs.gather, chosen, strategy)
    setup = Setup(self._programs, params, decoder, name, self.prefixes, chunk)
    # Measured costs outlast the batch, so that each request need not measure them anew.
    kind = name, repr(strategy), np.size(draft_vocab)  # type: ignore[arg-type]
    chooser = self._choosers.setdefault(kind, DepthChooser()) if adaptive else None
    return Batch(self._intake, setup, width, chooser)

  def score(self, tokens: Prompt, *, chunk: int = SCORE_CHUNK) -> np.ndarray:
    """Float32 logits [T, V] after each token. They have the same bits at every `chunk`."""
    check_integer("chunk", chunk, 1)
    ids = self.encode(tokens)
    out = np.empty((len(ids), self.config.vocab_size), np.float32)
    width = width_for(len(ids), chunk)
    pieces = Pieces(ids, Prefetcher(self.weights.table), width, [len(ids)])
    state = self._programs.start(Decoder(self.model), capacity_for(len(ids))).state

    def score_piece(start: int) -> int:
      nonlocal state
      stop, piece = pieces.take(start)
      ran = self._programs.score(self.weights.params, state, *piece, rows=pieces.rows)
      state, logits = ran.outputs
      out[start:stop] = real = np.asarray(logits)[0, : stop - start]
      if not (finite := np.isfinite(real).all(-1)).all():
        raise failure(start + int(np.argmin(finite)), ran)
      return stop - start

    done = score_piece(0)  # it compiles, which the bar should not count as a wait
    with token_bar("scoring", len(ids) - done) as bar:
      for start in range(done, len(ids), width):
        bar.update(score_piece(start))
    return out

  def save(self, folder: Folder, *, layout: str = "safetensors") -> None:
    """Writes the weights in the published layout, or "orbax". `load` opens both."""
    save(self.weights, folder, layout=layout)

  def save_prefixes(self, folder: Folder) -> None:
    """An interrupted save leaves the folder's previous contents."""
    prefix_store.write(Path(folder).expanduser(), self.weights, self._backend, self.prefixes)

  def load_prefixes(self, folder: Folder) -> None:
    """Adds saved entries to the cache. One whose numerics differ is rebuilt from its tokens."""
    if not self.prefixes.budget:
      raise FnxError("this engine has no room for prefixes; give it a prefix_budget")
    entries = prefix_store.read(Path(folder).expanduser(), self.weights, self._backend)
    for prefix, is_current in tqdm(entries, "opening prefixes", delay=5, leave=False):
      if is_current:
        self.prefixes.add(prefix)
      else:
        # A researcher's own drafter cannot be rebuilt from its name, so the default stands in.
        drafter = prefix.drafter if prefix.drafter in speculation.DRAFTERS else "mtp"
        depth = int(prefix.drafter != NO_DRAFTER)
        self.generate(prefix.tokens, 1, depth, drafter=drafter)
