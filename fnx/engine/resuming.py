"""Which state a batch's request begins from, and which of its states are saved for others."""

import dataclasses
import itertools
import logging

import numpy as np

from fnx.engine.drafting import Drafting
from fnx.engine.prefill import Prefill, chunks_of
from fnx.engine.prefix_cache import PrefixCache
from fnx.engine.programs import Programs, context_shapes
from fnx.engine.request import Request
from fnx.engine.validation import Validator
from fnx.errors import one_line
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import SCORE_CHUNK
from fnx.prefixes.prefix import Prefix, frontiers
from fnx.speculative import Context


@dataclasses.dataclass(frozen=True)
class Resumer:
  validator: Validator
  programs: Programs
  prefixes: PrefixCache
  drafting: Drafting
  chunk: int

  @property
  def has_old_params(self) -> bool:
    return self.drafting.source is not self.programs.params

  @property
  def saves_replies(self) -> bool:
    """A later turn has the reply in its prompt, where a part may act otherwise."""
    return bool(self.prefixes.budget) and not self.programs.watch.reads_is_reply

  def begin(self, request: Request) -> tuple[Context, Prefill]:
    """Its first state, and what is left of its prompt."""
    decoder = self.drafting.decoder
    capacity = request.capacity()
    if not (saved := self._saved(request)):
      return self.programs.start(decoder, self.drafting.params, capacity), self._prefill(request, 0)
    if (siblings := request.siblings) and siblings.prefix is saved:
      request.of_prompt = siblings.of_prompt
    request.cached_tokens = len(saved.tokens)
    context = saved.restored(context_shapes(decoder, 1, capacity))
    return context, self._prefill(request, request.cached_tokens)

  def preview(self, request: Request) -> Prefill:
    """If it began now."""
    saved = self._saved(request)
    return self._prefill(request, len(saved.tokens) if saved else 0)

  def share(self, request: Request, context: Context) -> None:
    """The state after its prompt, with any siblings."""
    if (siblings := request.siblings) and siblings.params is not self.drafting.source:
      siblings.prefix = self._prefix(request.prompt, context)
      siblings.params = self.drafting.source
      siblings.of_prompt = request.of_prompt
    request.siblings = None

  def save(self, request: Request, fed: Encoded, context: Context) -> None:
    # The device runs on past a request that only the host knows to have ended.
    is_in_step = np.asarray(context.state.length)[0] == len(fed)
    if is_in_step and not self._is_outdated(request):
      try:
        prefix = self._prefix(fed, context)
        self.prefixes.add(dataclasses.replace(prefix, salt=request.settings.cache_salt))
      except MemoryError as error:
        logging.getLogger("fnx").warning("A prefix was not saved: %s", one_line(error))

  def _prefix(self, fed: Encoded, context: Context) -> Prefix:
    shapes = context_shapes(self.drafting.decoder, 1, len(fed))
    return Prefix.of(fed.tokens, self.drafting.name, context, shapes, fed.images)

  def _saved(self, request: Request) -> Prefix | None:
    if (siblings := request.siblings) and siblings.params is self.drafting.source:
      return siblings.prefix
    if self._is_outdated(request) or request.settings.needs_every_token:
      return None
    return self.prefixes.longest(request.prompt, self.drafting.name, request.settings.cache_salt)

  def _is_outdated(self, request: Request) -> bool:
    """Whether the engine has taken other weights or code, for which its prefixes now are."""
    has_old_table = request.source.table is not self.programs.table
    return has_old_table or self.has_old_params or self.programs.is_retired

  def _prefill(self, request: Request, cached: int) -> Prefill:
    prompt = request.prompt
    saved_at = self._frontiers(prompt.tokens, cached) if self.prefixes.budget else []
    most = min(self.chunk, SCORE_CHUNK) if request.needs_all_logits else self.chunk
    prefill = Prefill(request, self.programs.new_feed(prompt), saved_at)
    for start, stop in itertools.pairwise([cached, *saved_at, len(prompt)]):
      prefill.chunks.extend(chunks_of(start, stop, most, self.programs.streams_experts))
    return prefill

  def _frontiers(self, prompt: np.ndarray, cached: int) -> list[int]:
    turns = self.validator.turns
    of_turns = [at for at in turns.boundaries(prompt) if at > cached] if turns else []
    return sorted({*frontiers(len(prompt), cached, self.prefixes.grid), *of_turns})
