"""Drafting, verification, sampling, checkpoint and rollback, as pure functions.

Axes: B batch, T tokens, V vocabulary.
"""

from fnx.model import commit
from fnx.ops.sampling import sampling_noise
from fnx.speculative.acceptance import Acceptance, RejectionSampling, SameDraw, Verification
from fnx.speculative.checkpoints import checkpoint, rollback
from fnx.speculative.drafters import Chain, Drafter, DraftRequest, Proposal
from fnx.speculative.lookup import LookupDrafter
from fnx.speculative.mtp import MtpDrafter, with_draft_vocabulary
from fnx.speculative.rounds import Context, Cursor, Decoder, Emitted
from fnx.speculative.sampling import Sampling
from fnx.speculative.strategies import RecurrentSlots, Replay, Strategy, TrailCommit, Verified

__all__ = [
  "Acceptance",
  "Chain",
  "Context",
  "Cursor",
  "Decoder",
  "DraftRequest",
  "Drafter",
  "Emitted",
  "LookupDrafter",
  "MtpDrafter",
  "Proposal",
  "RecurrentSlots",
  "RejectionSampling",
  "Replay",
  "SameDraw",
  "Sampling",
  "Strategy",
  "TrailCommit",
  "Verification",
  "Verified",
  "checkpoint",
  "commit",
  "rollback",
  "sampling_noise",
  "with_draft_vocabulary",
]
