"""The engine's calls."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from tqdm import tqdm

from fnx.engine.drafting import DraftVocab, read_vocab
from fnx.engine.holder import Holder
from fnx.engine.recorder import Recorder
from fnx.engine.request import OnTokens
from fnx.engine.results import Delta, Generation
from fnx.engine.scheduler import Batch
from fnx.engine.scoring import Scores, Scoring
from fnx.engine.settings import Completed
from fnx.engine.vision import ImageFeed
from fnx.errors import FnxError
from fnx.images.prompts import Encoded, Pictures, Prompt
from fnx.memory import Trace
from fnx.memory.size_classes import CHUNK, SCORE_CHUNK, STREAMED_CHUNK
from fnx.prefixes import files
from fnx.prefixes.prefix import NO_DRAFTER
from fnx.programs.progress import token_bar
from fnx.speculative import DRAFTERS, Drafter, Strategy
from fnx.storage.paths import UserPath, user_path
from fnx.text.tokenizer import Tokenizer
from fnx.validation.arguments import Positive, check_call, checked
from fnx.weights import save

_OF_A_BATCH = ("drafter", "rollback", "draft_vocab", "chunk")
_MOST_REPLIES_AT_ONCE = 8


class Engine(Holder):
  """Runs `weights`. With a `prefix_budget`, in bytes, requests resume from saved prefixes."""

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
      recorder.account()
    finally:
      self._programs.recorder = None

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
    batch = self._batch_for(depth, settings, min(max(n or 1, 1), _MOST_REPLIES_AT_ONCE))
    settings.update(n=n, on_tokens=on_tokens)
    ticket: Any = batch.submit(prompt, max_tokens, depth, temperature, seed, **settings)
    if n is not None:
      return [each.result() for each in tqdm(ticket, "replies", delay=5, leave=False)]
    while len(ticket.tokens) < 2 and batch.step():  # so that compiling does not count as a wait
      pass
    if not on_tokens:
      with token_bar("decoding", max_tokens) as bar:
        while batch.step():
          bar.update(len(ticket.tokens) - bar.n)
    return ticket.result()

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
    width: Positive = 8,
    *,
    drafter: str | Drafter | None = "mtp",
    rollback: str | Strategy = "trail",
    draft_vocab: DraftVocab = None,
    chunk: Positive | None = None,
  ) -> Batch:
    """Room for `width` requests at once. The keywords change the speed, and never a token.

    `draft_vocab` is the ids that the head may draft, a file of them, or a count of the lowest ids.
    `chunk` is the most tokens in a prefill step: by default 512, or 2,048 on a card with mapped
    experts.
    """
    self._follow_patches()
    programs = self._programs
    chunk = chunk or (STREAMED_CHUNK if programs.streams_experts else CHUNK)
    choose = functools.partial(self._drafting.choose, drafter, rollback, read_vocab(draft_vocab))
    return Batch(self.validator, programs, self.prefixes, choose, width, chunk)

  @checked
  def score(
    self,
    tokens: Prompt,
    *,
    chunk: Positive = SCORE_CHUNK,
    images: Pictures = None,
    reply_start: int | None = None,
  ) -> np.ndarray:
    """Float32 logits [T, V] after each id that `encode` gives. No `chunk` changes a bit.

    Parts are told that the ids from the index `reply_start` on are the reply's.
    """
    self._follow_patches()
    scoring = Scoring(self._programs, Completed())
    scoring.add(self.validator.encode(tokens, images=images), reply_start)
    return scoring.logits(chunk)

  @checked
  def logprobs(
    self,
    prompts: Sequence[Prompt],
    *,
    top: int = 0,
    width: Positive = 8,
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
    starts = reply_start if np.iterable(reply_start) else [reply_start] * len(prompts)
    lists = {"images": images, "reply_start": starts, "replay": replay}
    columns = [_for_each(len(prompts), name, items) for name, items in lists.items()]
    self._follow_patches()
    scoring = Scoring(self._programs, Completed(logprobs=top, echo=True, routing=routing))
    for prompt, pictures, *known in zip(prompts, *columns, strict=True):
      scoring.add(self.validator.encode(prompt, images=pictures), *known)
    return scoring.logprobs(width)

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
      files.write(user_path(folder), self.weights, self._numerics(), self.prefixes)

  @checked
  def load_prefixes(self, folder: UserPath) -> None:
    """Adds saved entries to the cache. One that is damaged or of other numerics is rebuilt."""
    if not self.prefixes.budget:
      raise FnxError("this engine has no room for prefixes; give it a prefix_budget")
    with self._programs.turn:
      entries = files.read(user_path(folder), self.weights, self._numerics())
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
