"""Flash-Next as Flax Linen modules. They own parameters only; state is passed in.

Axes: B batch, T tokens, S residual streams, D channels, H heads, C cache capacity, V vocabulary.
Activations are float32 in both dtypes. bfloat16 applies to weights, matmul inputs and caches.
"""

# ruff: noqa: F401 (what is not in `__all__` is for fnx's other packages)
from fnx.model.flash_next import FlashNext, Params
from fnx.model.functions import forward, forward_draft, initial_params
from fnx.model.parts import STOCK, Parts, Read
from fnx.model.patches import Patches
from fnx.model.positions import ImageTokens
from fnx.model.state import State, Trail, commit, initial_draft_state, initial_state
from fnx.model.step import Gather
from fnx.model.vision import VisionTower
from fnx.ops.parts import (
  Codec,
  DeltaRule,
  Mixer,
  Router,
  Selector,
  Site,
  Token,
  Unencoded,
  indexer_selector,
  top_k_router,
)

__all__ = [
  "Codec",
  "DeltaRule",
  "FlashNext",
  "ImageTokens",
  "Mixer",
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
  "indexer_selector",
  "initial_state",
  "top_k_router",
]
