"""What stands in for pieces of the model. `fnx/ops/parts.py` has each kind, and its stock one."""

import dataclasses
import fnmatch
import functools
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fnx.config import LINEAR, Config
from fnx.errors import FnxError, check_integer
from fnx.ops.parts import (
  Codec,
  DeltaRule,
  Mixer,
  Router,
  Selector,
  Site,
  Unencoded,
  indexer_selector,
  top_k_router,
)
from fnx.validation.arguments import checked_fields


@dataclasses.dataclass(frozen=True)
class Read:
  """A tap that changes nothing. `function` gets (name, positions [N], values [N, ...]).

  It is called on the host, for each sequence in each step. Drafts are among the tokens, and if one
  is rejected, its position comes again.
  """

  function: Callable[[str, np.ndarray, np.ndarray], None]


Tap = Callable[..., jax.Array] | Read  # a function takes the activation, and perhaps its site
_UNENCODED = Unencoded()
_OF_ALL_LAYERS = "router", "selector", "cache_codec", "state_codec"


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Parts:
  """Replacements for pieces of the model.

  The defaults are the published model's pieces, and None stands for them too.

  `mixers` are by layer. `taps` are by an activation's name, in which * stands for one component.
  `acceptance` is a `fnx.speculative.Acceptance`.
  """

  router: Router | None = top_k_router
  selector: Selector | None = indexer_selector
  mixers: Mapping[int, Mixer] = dataclasses.field(default_factory=dict)
  cache_codec: Codec | None = _UNENCODED
  state_codec: Codec | None = _UNENCODED
  taps: Mapping[str, Tap] = dataclasses.field(default_factory=dict)
  acceptance: Callable[..., Any] | None = None

  def __post_init__(self) -> None:
    for name in _OF_ALL_LAYERS:
      if getattr(self, name) is None:
        object.__setattr__(self, name, getattr(Parts, name))
    # Copies that cannot be changed, since a compiled program would not notice.
    for name in ("mixers", "taps"):
      object.__setattr__(self, name, types.MappingProxyType(dict(getattr(self, name))))
    for pattern, tap in self.taps.items():
      if not isinstance(pattern, str) or not (callable(tap) or isinstance(tap, Read)):
        raise FnxError(f"the tap for {pattern!r} must be a function or a Read, under a name")
    for layer, mixer in self.mixers.items():
      if not all(hasattr(mixer, name) for name in ("start", "write", "read")):
        raise FnxError(f"the mixer for layer {layer} must have start, write and read")

  @functools.cached_property
  def fingerprint(self) -> str:
    """For stored states. Code cannot be compared, so it holds only for this very object."""
    return uuid.uuid4().hex if self.changes_logits else ""

  @property
  def changes_logits(self) -> bool:
    patches = [tap for tap in self.taps.values() if not isinstance(tap, Read)]
    has_own_mixer = any(mixer != DeltaRule() for mixer in self.mixers.values())
    return bool(patches) or has_own_mixer or any(map(self._is_own, _OF_ALL_LAYERS))

  def _is_own(self, name: str) -> bool:
    return getattr(self, name) != getattr(Parts, name)

  def check_fit(self, config: Config) -> None:
    """A part that no layer would use is refused."""
    for layer in self.mixers:
      check_integer("the layer of a mixer", layer, 0, len(config.layer_types) - 1)
    stock = [kind == LINEAR for i, kind in enumerate(config.layer_types) if i not in self.mixers]
    for name, is_linear in (("state_codec", True), ("cache_codec", False), ("selector", False)):
      if self._is_own(name) and is_linear not in stock:
        raise FnxError(f"no layer of this model would use the {name}")

  def mixer_at(self, site: Site) -> Mixer:
    """Of a DeltaNet layer, or of one whose attention is replaced."""
    return self.mixers.get(site.layer, DeltaRule(self.state_codec))

  def taps_at(self, name: str) -> dict[str, Tap]:
    return {pattern: tap for pattern, tap in self.taps.items() if _matches(pattern, name)}


STOCK = Parts()


def _matches(pattern: str, name: str) -> bool:
  wanted = pattern.removeprefix("model.language_model.").split(".")
  own = name.split(".")
  return len(wanted) == len(own) and all(map(fnmatch.fnmatchcase, own, wanted))
