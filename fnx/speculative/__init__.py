"""Drafting, verification, sampling, checkpoint and rollback, as pure functions.

Axes: B batch, T tokens, V vocabulary.
"""

# ruff: noqa: F401 (what is not in `__all__` is for fnx's other packages)
from fnx.ops.sampling import sampling_noise
from fnx.speculative.acceptance import Acceptance, RejectionSampling, SameDraw, Verification
from fnx.speculative.checkpoints import checkpoint, rollback
from fnx.speculative.cursor import Cursor, Emitted
from fnx.speculative.drafters import DEEPEST, USUAL_DEPTH, Chain, Drafter, DraftRequest, Proposal
from fnx.speculative.lookup import LookupDrafter
from fnx.speculative.mtp import MtpDrafter
from fnx.speculative.rounds import Context, Decoder
from fnx.speculative.sampler import Sampler
from fnx.speculative.strategies import (
  STRATEGIES,
  RecurrentSlots,
  Replay,
  Strategy,
  TrailCommit,
  Verified,
)

DRAFTERS = "mtp", "lookup", "lookup+mtp"  # those that a name can ask for

__all__ = [
  "Acceptance",
  "Chain",
  "Decoder",
  "DraftRequest",
  "Drafter",
  "LookupDrafter",
  "MtpDrafter",
  "Proposal",
  "RecurrentSlots",
  "RejectionSampling",
  "Replay",
  "SameDraw",
  "Strategy",
  "TrailCommit",
  "Verification",
  "Verified",
  "checkpoint",
  "rollback",
  "sampling_noise",
]
