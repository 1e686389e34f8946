"""The vision tower's shape, and the tokens that mark an image, as `config.json` names them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from fnx.errors import FnxError, check_choice, check_integer, check_number
from fnx.validation.arguments import checked_fields
from fnx.validation.json_files import Fields, typed

_ACTIVATIONS = ("gelu_pytorch_tanh", "gelu_new", "gelu", "silu")
# Far past any real tower.
_LARGEST = {"depth": 1024, "patch_size": 256, "temporal_patch_size": 16, "spatial_merge_size": 16}
_LARGEST_SIZE = 2**20
_SYNONYMS = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}


class _Extras(Fields):
  deepstack_visual_indexes: list[int] | None = None
  rope_parameters: dict[str, Any] | None = None


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
  """`vision_config`. The defaults are the published tower's."""

  depth: int = 27
  hidden_size: int = 1152
  intermediate_size: int = 4304
  num_heads: int = 16
  hidden_act: str = "gelu_pytorch_tanh"
  in_channels: int = 3
  patch_size: int = 16
  temporal_patch_size: int = 2
  spatial_merge_size: int = 2
  num_position_embeddings: int = 2304
  out_hidden_size: int = 2560
  rope_theta: float = 10_000.0

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      if field.type is int:
        least = 0 if field.name == "depth" else 1
        most = _LARGEST.get(field.name, _LARGEST_SIZE)
        check_integer(f"the tower's {field.name}", getattr(self, field.name), least, most)
    check_choice("the tower's hidden_act", self.hidden_act, _ACTIVATIONS)
    check_choice("the tower's in_channels", self.in_channels, (3,))
    check_number("the tower's rope_theta", self.rope_theta, 2, 1e30)
    if self.hidden_size % (4 * self.num_heads):  # half of a head turns with each axis, in pairs
      raise FnxError(
        f"the tower's hidden_size ({self.hidden_size}) must be a multiple of 4 times its num_heads"
      )

  @property
  def patches_per_token(self) -> int:
    return self.spatial_merge_size**2

  @property
  def token_side(self) -> int:
    """In pixels."""
    return self.patch_size * self.spatial_merge_size

  @property
  def patch_shape(self) -> tuple[int, ...]:
    return self.in_channels, self.temporal_patch_size, self.patch_size, self.patch_size

  @property
  def grid_side(self) -> int:
    """Of the square of learned position vectors."""
    return math.isqrt(self.num_position_embeddings)

  @classmethod
  def from_dict(cls, published: Mapping[str, Any]) -> Self:
    """Reads the `vision_config` of a parsed `config.json`."""
    stored = typed(dict, published.get("vision_config") or {}, "the config's vision_config")
    extras = typed(_Extras, stored, "the config's vision_config")
    if extras.deepstack_visual_indexes:
      raise FnxError("the tower has deepstack_visual_indexes, which Flash-Next's does not use")
    rope = extras.rope_parameters or {}
    check_choice("the tower's rope_type", rope.get("rope_type", "axial"), ("axial", "default"))
    given = {_SYNONYMS.get(key, key): x for key, x in (stored | rope).items() if x is not None}
    return cls(**{f.name: given[f.name] for f in dataclasses.fields(cls) if f.name in given})

  def to_dict(self) -> dict[str, Any]:
    """What `config.json` holds as `vision_config`."""
    fields = dataclasses.asdict(self)
    rope = {"rope_type": "axial", "rope_theta": fields.pop("rope_theta")}
    return {**fields, "model_type": "qwen4_exp_vision", "rope_parameters": rope}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionTokens:
  """A template writes an image as a start, one pad and an end. The defaults are the published."""

  image_token_id: int = 248_056  # the pad
  video_token_id: int = 248_057
  vision_start_token_id: int = 248_053
  vision_end_token_id: int = 248_054

  @classmethod
  def from_dict(cls, published: Mapping[str, Any]) -> Self:
    """A config for text alone may hold null in these places."""
    names = (field.name for field in dataclasses.fields(cls))
    return cls(**{name: published[name] for name in names if type(published.get(name)) is int})
