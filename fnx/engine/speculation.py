"""Drafters and rollback strategies by name."""

import logging

from fnx.engine.prefix_cache import NO_DRAFTER
from fnx.errors import check_choice
from fnx.model import FlashNext
from fnx.speculative import (
  Chain,
  Drafter,
  LookupDrafter,
  MtpDrafter,
  RecurrentSlots,
  Replay,
  Strategy,
  TrailCommit,
)

DRAFTERS = ("mtp", "lookup", "lookup+mtp")
STRATEGIES: dict[str, Strategy] = {
  "trail": TrailCommit(),
  "slots": RecurrentSlots(),
  "replay": Replay(),
}
# Ahead of the head, lookup should speak only when it has a long match.
_LONG_MATCH = 5


def choose_drafter(model: FlashNext, choice: str | Drafter | None) -> tuple[str, Drafter | None]:
  """The drafter, and the name under which prefix checkpoints file its memory."""
  if choice is None:
    return NO_DRAFTER, None
  if not isinstance(choice, str):
    return repr(choice), choice
  check_choice("drafter", choice, DRAFTERS)
  if choice == "mtp" and not model.config.mtp_num_hidden_layers:
    return NO_DRAFTER, None
  if choice == "lookup" or not model.config.mtp_num_hidden_layers:
    return "lookup", LookupDrafter()
  head = MtpDrafter(model)
  return choice, head if choice == "mtp" else Chain(LookupDrafter(shortest=_LONG_MATCH), head)


def warn_of_missing_head(used: str) -> None:
  instead = "without drafts" if used == NO_DRAFTER else f"with {used} drafts alone"
  logging.getLogger("fnx").warning("This checkpoint has no draft head: decoding %s.", instead)


def choose_strategy(choice: str | Strategy) -> Strategy:
  if not isinstance(choice, str):
    return choice
  check_choice("rollback", choice, tuple(STRATEGIES))
  return STRATEGIES[choice]
