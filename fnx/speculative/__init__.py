"""Drafting, verification, sampling, checkpoint and rollback, as pure functions.

Axes: B batch, T tokens, V vocabulary.
"""

from fnx.model import commit
from fnx.speculative.checkpoints import checkpoint, rollback
from fnx.speculative.drafters import Drafter, Draw, MtpDrafter
from fnx.speculative.rounds import Decoder, Decoding, Emitted
from fnx.speculative.sampling import Sampling, sample, sampling_noise

__all__ = [
  "Decoder",
  "Decoding",
  "Drafter",
  "Draw",
  "Emitted",
  "MtpDrafter",
  "Sampling",
  "checkpoint",
  "commit",
  "rollback",
  "sample",
  "sampling_noise",
]
