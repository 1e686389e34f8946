"""The engine: one model, its compiled programs, and its saved prefixes."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from tqdm import tqdm

from fnx.config import Config
from fnx.engine import prefixes, scoring
from fnx.engine.drafting import Drafting, DraftingChoices, DraftVocab, read_vocab
from fnx.engine.prefix_cache import NO_DRAFTER, PrefixCache
from fnx.engine.programs import Programs
from fnx.engine.recorder import Recorder
from fnx.engine.request import OnTokens
from fnx.engine.results import Delta, Generation
from fnx.engine.scheduler import Batch
from fnx.engine.scoring import Scores
from fnx.engine.validation import Validator
from fnx.engine.vision import ImageFeed
from fnx.errors import FnxError, check_integer
from fnx.images.prompts import Encoded, Pictures, Prompt
from fnx.memory import Trace
from fnx.memory.size_classes import CHUNK, PREFIX_GRID, SCORE_CHUNK, STREAMED_CHUNK
from fnx.model import STOCK, FlashNext, Parts
from fnx.ops import resolve_backend
from fnx.ple import Table
from fnx.ple.hashing import HASH_SETTINGS
from fnx.programs import monkeypatches
from fnx.programs.progress import token_bar
from fnx.speculative import DRAFTERS, Drafter, Strategy
from fnx.storage.paths import UserPath, user_path
from fnx.system import forks
from fnx.text.tokenizer import Tokenizer
from fnx.validation.arguments import check_call, checked
from fnx.weights import Weights, replacing, save
from fnx.weights.tree import param_shapes

_OF_A_BATCH = ("drafter", "rollback", "draft_vocab", "chunk")
_MOST_REPLIES_AT_ONCE = 8


class Engine:
  """Runs `weights`. With a `prefix_budget`, in bytes, requests resume from saved prefixes."""

  @checked
  def __init__(
    self,
    weights: Weights,
    *,
    prefix_budget: int = 0,
    prefix_grid: int = PREFIX_GRID,
    backend: str = "auto",
    parts: Parts | None = None,
  ) -> None:
    forks.check_jax_runs()
    self.prefixes = PrefixCache(prefix_budget, prefix_grid)
    chosen = resolve_backend(backend)
    self._run(FlashNext(weights.config, weights.dtype, True, chosen, parts or STOCK), weights)

  def _run(self, model: FlashNext, weights: Weights) -> None:
    """Later requests get new programs. Those under way finish as they began, and save no prefix."""
    if np.dtype(model.dtype) != weights.dtype:
      raise FnxError(f"the weights are {weights.dtype.name}; load them in the model's dtype")
    if model.config != weights.config:
      if param_shapes(model.config) != param_shapes(weights.config):
        raise FnxError("these weights do not have the shapes that the new config implies")
      _check_hash(weights.table, model.config)
      weights = dataclasses.replace(weights, config=model.config)
    model.parts.check_fit(model.config)
    earlier = getattr(self, "_programs", None)
    self._programs: Programs = Programs(model, weights, earlier)
    if earlier:
      earlier.is_retired = True
    self._model = model
    self._weights = weights
    self.validator = Validator(weights)
    self._drafting = DraftingChoices(self._programs.model, bool(weights.mesh))
    self._code = monkeypatches.current()
    self._forget_states()

  def _forget_states(self) -> None:
    self.prefixes.clear()
    # Code cannot be compared, so states that parts have shaped hold only for this very engine.
    self._parts_mark = uuid.uuid4().hex if self._model.parts.changes_logits else ""

  @property
  def model(self) -> FlashNext:
    """This, `config` and `weights` may be assigned to, which drops the saved prefixes."""
    self._follow_patches()
    return self._model

  @model.setter
  @checked
  def model(self, model: FlashNext) -> None:
    self._run(model, self.weights)

  @property
  def config(self) -> Config:
    return self._model.config

  @config.setter
  @checked
  def config(self, config: Config) -> None:
    self._run(self._model.clone(config=config), self.weights)

  @property
  def weights(self) -> Weights:
    return self._weights

  @weights.setter
  @checked
  def weights(self, weights: Weights) -> None:
    self._run(self._model.clone(config=weights.config, dtype=weights.dtype), weights)

  def _numerics(self) -> prefixes.Numerics:
    model = self._model
    changes = self._parts_mark + monkeypatches.fingerprint() + "inexact" * (not model.exact)
    changes += "another rule" * (not self._drafting.keeps_serial_tokens)  # its head may not rest
    text = prefixes.numerics_digest(self.weights, self._programs.backend, changes)
    return lambda has_images: text + (self.validator.tower.digest if has_images else "")

  def _follow_patches(self) -> None:
    forks.check_jax_runs()
    monkeypatches.refuse_patches_that_kernels_would_miss()
    if self._code is not monkeypatches.current() or self._programs.watch.has_changed():
      self._run(self._model, self.weights)

  def __repr__(self) -> str:
    config = self.config
    head = "a" if config.mtp_num_hidden_layers else "no"
    return (
      f"Engine({len(config.layer_types)} layers of {config.num_experts} experts, {head} draft head,"
      f" {config.vocab_size:,} ids, {self.weights.dtype.name},"
      f" backend={self.backend!r})"
    )

  @property
  def tokenizer(self) -> Tokenizer | None:
    return self.validator.tokenizer

  @property
  def backend(self) -> str:
    """The full name of the back end that runs."""
    return self._programs.backend.name

  @property
  def arithmetic(self) -> int | None:
    """The version that it computes in, or None if its back end has bits of its own."""
    return self._programs.backend.arithmetic

  @property
  def compilations(self) -> int:
    """The number of programs that it has had to wait for: compiled, or read from disk."""
    return self._programs.compilations

  @contextlib.contextmanager
  def record_memory(self) -> Iterator[Trace]:
    """A trace of the device buffers that the calls inside the `with` allocate and release."""
    self._programs.recorder = recorder = Recorder()
    try:
      yield recorder.trace
      recorder.before()
    finally:
      self._programs.recorder = None

  @checked
  def use_table(self, table: Table) -> None:
    """Later requests read `table`. Nothing is compiled again, and saved prefixes are dropped."""
    _check_hash(table, self.config)
    with self._programs.turn:
      self._weights = dataclasses.replace(self.weights, table=table)
      self._programs.table = table
      self.prefixes.clear()

  @checked
  def use_params(self, params: Mapping[str, Any]) -> None:
    """Requests that have not begun get these parameters, and saved prefixes are dropped.

    They are cast to the engine's dtype. Nothing is compiled again unless their form is new, as it
    is with the first adapter; a batch must then be made anew.
    """
    with self._programs.turn:
      cast, is_alike = replacing.fitted(params, self.weights)
      weights = dataclasses.replace(self.weights, params=cast)
      if is_alike:
        self._weights = weights
        self._programs.use(cast, self._model.parts)
        self.prefixes.clear()
      else:
        self._run(self._model, weights)

  @checked
  def use_parts(self, parts: Parts) -> None:
    """As `use_params`. Nothing is compiled again if only their parameters' values are new."""
    with self._programs.turn:
      model = self._model.clone(parts=parts)
      if replacing.form_of(parts) == replacing.form_of(self._model.parts):
        self._programs.use(self.weights.params, parts)
        self._model = model
        self._forget_states()
      else:
        self._run(model, self.weights)

  @checked
  def encode(
    self,
    prompt: Prompt,
    *,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    images: Pictures = None,
  ) -> np.ndarray:
    """The prompt as checked token ids [T], with each image's pad repeated.

    With `chat`, text becomes one user message, which begins with the `images`.
    """
    options: dict[str, Any] = {"chat": chat, "template_options": template_options, "images": images}
    return self.validator.encode(prompt, **options).tokens

  def image_feed(self, prompt: Encoded) -> ImageFeed:
    """What `forward` takes as `images`, a step at a time, for a prompt that `validator` encoded."""
    return self._programs.new_feed(prompt)

  @overload
  def generate(self, *arguments: Any, n: None = None, **settings: Any) -> Generation: ...
  @overload
  def generate(self, *arguments: Any, n: int, **settings: Any) -> list[Generation]: ...
  @checked  # type: ignore[misc]
  def generate(
    self,
    prompt: Prompt,
    max_tokens: int = 64,
    depth: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    *,
    on_tokens: OnTokens | None = None,
    n: int | None = None,
    **settings: Any,
  ) -> Generation | list[Generation]:
    """Runs one request. The other keywords are those of `batch` and of `Batch.submit`.

    With `n` it gives a list of that many replies, from one prefill.
    """
    if n is not None:
      batch = self._batch_for(depth, settings, min(max(n, 1), _MOST_REPLIES_AT_ONCE))
      settings.update(n=n, on_tokens=on_tokens)
      tickets: Any = batch.submit(prompt, max_tokens, depth, temperature, seed, **settings)
      return [each.result() for each in tqdm(tickets, "replies", delay=5, leave=False)]
    batch = self._batch_for(depth, settings)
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

  @checked
  def stream(
    self,
    prompt: Prompt,
    max_tokens: int = 64,
    depth: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    **settings: Any,
  ) -> Iterator[Delta]:
    """`generate` as an iterator, whose last item holds the result. Leaving it ends the request."""
    if "n" in settings:
      raise FnxError("a stream is one reply; give n to `generate` or to `Batch.submit`")
    batch = self._batch_for(depth, settings)
    ticket = batch.submit(prompt, max_tokens, depth, temperature, seed, **settings)

    def deltas() -> Iterator[Delta]:
      while not ticket.done:
        batch.step()
        if (delta := ticket.read()).tokens or delta.result:
          yield delta

    return deltas()  # only this is lazy, so that a bad request is refused by the call itself

  def _batch_for(self, depth: int | None, settings: dict[str, Any], width: int = 1) -> Batch:
    """It takes the batch's own keywords out of the `settings`."""
    own = {name: settings.pop(name) for name in _OF_A_BATCH if name in settings}
    check_call(Engine.batch, self, **own)
    # Without drafts, one set of programs serves every drafter and strategy.
    return self.batch(width, **own | {"drafter": None, "rollback": "trail"} if depth == 0 else own)

  @checked
  def batch(
    self,
    width: int = 8,
    *,
    drafter: str | Drafter | None = "mtp",
    rollback: str | Strategy = "trail",
    draft_vocab: DraftVocab = None,
    chunk: int | None = None,
  ) -> Batch:
    """Room for `width` requests at once. The keywords change the speed, and never a token.

    `draft_vocab` is the ids that the head may draft, a file of them, or a count of the lowest ids.
    `chunk` is the most tokens in a prefill step: by default 512, or 2,048 on a card with mapped
    experts.
    """
    self._follow_patches()
    check_integer("width", width, 1)
    if chunk is None:
      chunk = STREAMED_CHUNK if self._programs.streams_experts else CHUNK
    check_integer("chunk", chunk, 1)
    programs = self._programs
    choices = drafter, rollback, read_vocab(draft_vocab)
    drafting = self._drafting

    def choose() -> Drafting:
      return drafting.choose(*choices, programs.params, programs.parts)

    return Batch(self.validator, programs, self.prefixes, choose, width, chunk)

  @checked
  def score(
    self,
    tokens: Prompt,
    *,
    chunk: int = SCORE_CHUNK,
    images: Pictures = None,
    reply_start: int | None = None,
  ) -> np.ndarray:
    """Float32 logits [T, V] after each id that `encode` gives. No `chunk` changes a bit.

    Parts are told that the ids from the index `reply_start` on are the reply's.
    """
    check_integer("chunk", chunk, 1)
    self._follow_patches()
    prompt = self.validator.encode(tokens, images=images)
    given = scoring.Given.of(self._programs, prompt, reply_start)
    return scoring.logits(self._programs, given, chunk)

  @checked
  def logprobs(
    self,
    prompts: Sequence[Prompt],
    *,
    top: int = 0,
    width: int = 8,
    images: Sequence[Pictures] | None = None,
    reply_start: int | Sequence[int] | None = None,
    routing: bool = False,
    replay: Sequence[np.ndarray] | None = None,
  ) -> list[Scores]:
    """Each token's log-probability, and its `top` alternatives, for up to `width` prompts a step.

    They have the bits that `generate` reports, and no array [T, V] is ever held. `reply_start` is
    as for `score`, and `routing` as for a request. `replay` has recorded `experts`, to run in
    place of the router's choice. It and `images` have an item for each prompt.
    """
    self.validator.check_top("top", top)
    check_integer("width", width, 1)
    starts = reply_start if np.iterable(reply_start) else [reply_start] * len(prompts)
    lists = {"images": images, "reply_start": starts, "replay": replay}
    columns = [_for_each(len(prompts), name, items) for name, items in lists.items()]
    self._follow_patches()
    sequences = [
      scoring.Given.of(self._programs, self.validator.encode(prompt, images=pictures), *known)
      for prompt, pictures, *known in zip(prompts, *columns, strict=True)
    ]
    return scoring.logprobs(self._programs, sequences, top, width, routing)

  @checked
  def save(self, folder: UserPath, *, layout: str = "safetensors") -> None:
    """Writes the weights in the published layout, "orbax" or "gguf". `load` opens them all."""
    if not self._model.parts.are_stock:
      raise FnxError(
        "a checkpoint cannot hold this engine's parts; write the weights alone with"
        " fnx.weights.save, and the parts' parameters with Parts.save"
      )
    save(self.weights, folder, layout=layout)

  @checked
  def save_prefixes(self, folder: UserPath) -> None:
    """Writes the prefix cache to a folder.

    An interrupted save leaves the folder's previous contents.
    """
    with self._programs.turn:
      prefixes.write(user_path(folder), self.weights, self._numerics(), self.prefixes)

  @staticmethod
  def holds_prefixes(folder: UserPath) -> bool:
    """False for a folder that is absent or empty. One that holds something else is refused."""
    return prefixes.holds_prefixes(user_path(folder))

  @checked
  def load_prefixes(self, folder: UserPath) -> None:
    """Adds saved entries to the cache. One that is damaged or of other numerics is rebuilt."""
    if not self.prefixes.budget:
      raise FnxError("this engine has no room for prefixes; give it a prefix_budget")
    with self._programs.turn:
      entries = prefixes.read(user_path(folder), self.weights, self._numerics())
      for prefix in tqdm(entries, "opening prefixes", delay=5, leave=False):
        if prefix.arrays:
          self.prefixes.add(prefix)
        else:
          # A researcher's own drafter cannot be rebuilt from its name, so the default stands in.
          drafter = prefix.drafter if prefix.drafter in DRAFTERS else "mtp"
          depth = int(prefix.drafter != NO_DRAFTER)
          self.generate(prefix.fed, 1, depth, drafter=drafter)


def _for_each(count: int, name: str, items: Any) -> Any:
  if items is not None and len(items) != count:
    raise FnxError(f"{name} must have an item for each of the {count} prompts")
  return [None] * count if items is None else items


def _check_hash(table: Table, config: Config) -> None:
  if not all(getattr(table.config, name) == getattr(config, name) for name in HASH_SETTINGS):
    raise FnxError("this table belongs to a model with another hash or row width")
