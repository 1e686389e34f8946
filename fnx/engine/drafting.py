"""How a batch drafts: its drafter and rollback strategy, and the ids that its head may draft."""

import dataclasses
import logging
import os
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fnx.engine.depth import DepthChooser
from fnx.engine.prefix_cache import NO_DRAFTER
from fnx.engine.steps import DRAFTER
from fnx.errors import FnxError, check_choice, check_integer
from fnx.model import FlashNext, Params, Parts
from fnx.ops.skeletons import split
from fnx.speculative import (
  DRAFTERS,
  STRATEGIES,
  Chain,
  Decoder,
  Drafter,
  LookupDrafter,
  MtpDrafter,
  SameDraw,
  Strategy,
  with_draft_vocabulary,
)
from fnx.storage import digests
from fnx.storage.paths import read_tokens
from fnx.validation.arguments import as_array

# Ahead of the head, lookup should speak only when it has a long match.
_LONG_MATCH = 5

DraftVocab = int | str | os.PathLike[str] | Sequence[int] | np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Drafting:
  name: str  # under which saved prefixes file the drafter's memory
  decoder: Decoder
  chooser: DepthChooser | None
  vocabulary: np.ndarray | None  # the ids that the head may draft
  source: Params  # the engine's parameters
  params: Params = dataclasses.field(init=False)  # with the vocabulary's rows and the drafter's own

  def __post_init__(self) -> None:
    ids = self.vocabulary
    params = self.source if ids is None else with_draft_vocabulary(self.source, ids)
    own = [jnp.array(np.asarray(array)) for array in split(self.decoder.drafter)[0]]
    object.__setattr__(self, "params", {**params, DRAFTER: own} if own else params)


def read_vocab(given: DraftVocab) -> DraftVocab:
  return read_tokens(given) if isinstance(given, str | os.PathLike) else given


class DraftingChoices:
  """One engine's. Measured costs outlast a batch, so that each need not measure them anew."""

  def __init__(self, model: FlashNext) -> None:
    self._model = model
    self._choosers: dict[tuple[str, str, int], DepthChooser] = {}
    self._has_warned = False

  def choose(
    self,
    drafter: str | Drafter | None,
    rollback: str | Strategy,
    adaptive: bool,
    draft_vocab: DraftVocab,
    params: Params,
    parts: Parts,
  ) -> Drafting:
    if adaptive and self._model.parts.acceptance not in (None, SameDraw()):
      raise FnxError(
        "adaptive depth follows timings, on which this acceptance rule's tokens would then depend"
      )
    name, chosen = self._drafter(drafter, parts.drafter)
    if isinstance(rollback, str):
      check_choice("rollback", rollback, tuple(STRATEGIES))
      rollback = STRATEGIES[rollback]
    if isinstance(draft_vocab, int | np.integer):
      check_integer("draft_vocab", draft_vocab, 1, self._model.config.vocab_size)
      draft_vocab = np.arange(draft_vocab)
    ids = as_array("draft_vocab", draft_vocab) if draft_vocab is not None and chosen else None
    kind = name, repr(rollback), 0 if ids is None else ids.size
    chooser = self._choosers.setdefault(kind, DepthChooser()) if adaptive else None
    return Drafting(name, Decoder(self._model, None, chosen, rollback), chooser, ids, params)

  def _drafter(
    self, choice: str | Drafter | None, own: Drafter | None
  ) -> tuple[str, Drafter | None]:
    """`own` stands in for the head."""
    if choice is None:
      return NO_DRAFTER, None
    if not isinstance(choice, str):
      return repr(choice) + "".join(map(digests.of_array, split(choice)[0])), choice
    check_choice("drafter", choice, DRAFTERS)
    if choice == "lookup":
      return choice, LookupDrafter()
    if own is not None or self._model.config.mtp_num_hidden_layers:
      head = MtpDrafter(self._model) if own is None else own
      chosen = head if choice == "mtp" else Chain(LookupDrafter(shortest=_LONG_MATCH), head)
      return (choice, chosen) if own is None else self._drafter(chosen, None)
    if not self._has_warned:
      self._has_warned = True
      instead = "without drafts" if choice == "mtp" else "with lookup drafts alone"
      logging.getLogger("fnx").warning(
        "This checkpoint has no draft head: decoding %s. draft_head names one kept apart.", instead
      )
    return self._drafter(None if choice == "mtp" else "lookup", None)
