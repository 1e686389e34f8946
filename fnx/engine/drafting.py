"""How a batch drafts: its drafter and rollback strategy, and the ids that its head may draft."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fnx import speculative
from fnx.engine.steps import DRAFTER
from fnx.errors import check_choice, check_integer
from fnx.gain import Choice, Chooser
from fnx.gain.shortlists import TwoPasses, Vocabulary
from fnx.model import FlashNext, Params, Parts
from fnx.ops.skeletons import split
from fnx.prefixes.prefix import NO_DRAFTER
from fnx.speculative import STRATEGIES, Decoder, Drafter, LookupDrafter, MtpDrafter, Strategy
from fnx.speculative.mtp import SHORTLIST
from fnx.storage import digests
from fnx.storage.paths import read_tokens
from fnx.storage.quantised import Quantised
from fnx.validation.arguments import as_array

# Ahead of the head, lookup should speak only when it has a long match.
_LONG_MATCH = 5
_NO_HEAD = "This checkpoint has no draft head, so none drafts. draft_head names one kept apart."

DraftVocab = int | str | os.PathLike[str] | Sequence[int] | np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Drafting:
  decoder: Decoder
  source: Params  # the engine's parameters
  params: Params  # with the head's shortlist, and the drafter's own
  name: str = NO_DRAFTER  # under which saved prefixes file the drafter's memory
  strategy: Strategy = STRATEGIES["trail"]
  chooser: Chooser | None = None  # None if timings may not decide
  rests: bool = False  # whether rounds without drafts leave the drafter out
  warn: Callable[[], None] | None = None  # of a head that was asked for, but is not there

  def depth_for(self, asked: int | None) -> int | None:
    if asked is None and self.chooser:
      return None
    if asked and self.warn:
      self.warn()
    depth = speculative.USUAL_DEPTH if asked is None else asked
    return depth if self.decoder.drafter else 0

  def of_a_round(self, choice: Choice) -> tuple[Decoder, Params]:
    """Without drafts there is nothing to undo, so all strategies share that program."""
    decoder = self.decoder
    decoder = dataclasses.replace(decoder, strategy=self.strategy) if choice.depth else decoder
    if self.rests and not choice.uses_drafter:
      return dataclasses.replace(decoder, drafter=None), self.source
    return decoder, self.params


def may_follow_timings() -> bool:
  """Several processes would disagree on them. And the drafts that they leave out run as NaN."""
  return jax.process_count() == 1 and not jax.config.values["jax_debug_nans"]


def read_vocab(given: DraftVocab) -> DraftVocab:
  return read_tokens(given) if isinstance(given, str | os.PathLike) else given


class DraftingChoices:
  """One engine's. What it has measured and prepared outlasts a batch."""

  def __init__(self, model: FlashNext, devices: int) -> None:
    self._model = model
    self._has_two_passes = bool(TwoPasses.bytes_for(model.config, devices))
    self._choosers: dict[tuple[str, str, int], Chooser] = {}
    self._two_passes: TwoPasses | None = None
    self._warn = functools.cache(lambda: logging.getLogger("fnx").warning(_NO_HEAD))
    self.keeps_serial_tokens = model.parts.acceptance in (None, speculative.SameDraw())

  def choose(
    self,
    drafter: str | Drafter | None,
    rollback: str | Strategy,
    draft_vocab: DraftVocab,
    params: Params,
    parts: Parts,
  ) -> Drafting:
    name, chosen = self._drafter(drafter, parts.drafter)
    if isinstance(rollback, str):
      check_choice("rollback", rollback, tuple(STRATEGIES))
      rollback = STRATEGIES[rollback]
    if isinstance(draft_vocab, int | np.integer):
      check_integer("draft_vocab", draft_vocab, 1, self._model.config.vocab_size)
      draft_vocab = np.arange(draft_vocab)
    ids = as_array("draft_vocab", draft_vocab) if draft_vocab is not None and chosen else None
    own = {
      SHORTLIST: self._shortlist(params, ids) if chosen and name != "lookup" else None,
      DRAFTER: [jnp.array(np.asarray(array)) for array in split(chosen)[0]],
    }

    chooser = None
    if drafter is not None and may_follow_timings() and self.keeps_serial_tokens:
      asked = drafter if isinstance(drafter, str) else name
      kind = asked, repr(rollback), 0 if ids is None else ids.size
      chooser = self._choosers.setdefault(kind, Chooser(bool(chosen), looks_up=drafter == "mtp"))
    lacks_head = isinstance(drafter, str) and "mtp" in drafter and name in (NO_DRAFTER, "lookup")
    return Drafting(
      Decoder(self._model, drafter=chosen),
      source=params,
      params=params | {key: value for key, value in own.items() if value},
      name=name,
      strategy=rollback,
      chooser=chooser,
      rests=bool(chooser) and name == "mtp" and not parts.reads,
      warn=self._warn if lacks_head else None,
    )

  def _shortlist(self, params: Params, ids: np.ndarray | None) -> Vocabulary | TwoPasses | None:
    matrix = params["lm_head" if "lm_head" in params else "embed_tokens"]["weight"]
    if ids is not None:
      return Vocabulary.of(matrix, ids)
    if not (self._has_two_passes and isinstance(matrix, jax.Array | Quantised)):
      return None
    if not (self._two_passes and self._two_passes.stands_for(matrix)):
      self._two_passes = TwoPasses.of(matrix, self._model.ops.backend)
    return self._two_passes

  def _drafter(
    self, choice: str | Drafter | None, own: Drafter | None
  ) -> tuple[str, Drafter | None]:
    """`own` stands in for the head."""
    if choice is None:
      return NO_DRAFTER, None
    if not isinstance(choice, str):
      return repr(choice) + "".join(map(digests.of_array, split(choice)[0])), choice
    check_choice("drafter", choice, speculative.DRAFTERS)
    if choice == "lookup":
      return choice, LookupDrafter()
    if own is None and not self._model.config.mtp_num_hidden_layers:
      return self._drafter(None if choice == "mtp" else "lookup", None)
    head = MtpDrafter(self._model) if own is None else own
    chosen = head if choice == "mtp" else speculative.Chain(LookupDrafter(_LONG_MATCH), head)
    return (choice, chosen) if own is None else self._drafter(chosen, None)
