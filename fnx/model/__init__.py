"""Flash-Next as Flax Linen modules. They own parameters only; state is passed in.

Axes: B batch, T tokens, S residual streams, D channels, H heads, C cache capacity, V vocabulary.
Activations are float32 in both dtypes. bfloat16 applies to weights, matmul inputs and caches.
"""

from fnx.model.flash_next import FlashNext, Gather, Params
from fnx.model.functions import forward, forward_draft, initial_params
from fnx.model.parts import (
  Codec,
  DeltaRule,
  Mixer,
  Parts,
  Read,
  Router,
  Selector,
  Site,
  Token,
  Unencoded,
  indexer_selector,
  top_k_router,
)
from fnx.model.patches import Patches
from fnx.model.positions import ImageTokens
from fnx.model.state import State, Trail, commit, initial_draft_state, initial_state
from fnx.model.vision import VisionTower

__all__ = [
  "Codec",
  "DeltaRule",
  "FlashNext",
  "Gather",
  "ImageTokens",
  "Mixer",
  "Params",
  "Parts",
  "Patches",
  "Read",
  "Router",
  "Selector",
  "Site",
  "State",
  "Token",
  "Trail",
  "Unencoded",
  "VisionTower",
  "commit",
  "forward",
  "forward_draft",
  "indexer_selector",
  "initial_draft_state",
  "initial_params",
  "initial_state",
  "top_k_router",
]
