"""What stands in for pieces of the model. `fnx/ops/parts.py` has each kind, and its stock one."""

import collections
import dataclasses
import fnmatch
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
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
from fnx.ops.skeletons import Skeleton, split
from fnx.storage import part_files
from fnx.storage.paths import UserPath
from fnx.validation.arguments import checked, checked_fields

PARTS = "parts"  # where an engine's programs find the parts' arrays among the parameters


@dataclasses.dataclass(frozen=True)
class Read:
  """A tap that changes nothing. `function` gets (name, positions [N], values [N, ...]).

  If it takes a fourth argument, that is the `request_id`. It is called on the host after each step,
  for the tokens that a request has kept. Without an engine, the id is the row of `forward`'s batch.
  """

  function: Callable[..., None]


Tap = Callable[..., jax.Array] | Read  # a function takes the activation, and perhaps its site
_UNENCODED = Unencoded()
_OF_ALL_LAYERS = "router", "selector", "cache_codec", "state_codec"


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Parts:
  """Replacements for pieces of the model.

  The defaults are the published model's pieces, and None stands for them too.

  `mixers` are by layer. `taps` are by an activation's name, in which * stands for one component.
  `acceptance` and `drafter` are as in `fnx.speculative`. The drafter stands in for the MTP head.

  A part that is a pytree has its arrays as parameters. `Parts` is a pytree of those, so `jax.grad`
  and optax take it as it is.
  """

  router: Router | None = top_k_router
  selector: Selector | None = indexer_selector
  mixers: Mapping[int, Mixer] = dataclasses.field(default_factory=dict)
  cache_codec: Codec | None = _UNENCODED
  state_codec: Codec | None = _UNENCODED
  taps: Mapping[str, Tap] = dataclasses.field(default_factory=dict)
  acceptance: Callable[..., Any] | None = None
  drafter: Any = None

  def __post_init__(self) -> None:
    pieces = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
    pieces |= {name: getattr(Parts, name) for name in _OF_ALL_LAYERS if pieces[name] is None}
    pieces |= {"mixers": dict(self.mixers), "taps": collections.OrderedDict(self.taps)}
    arrays, skeleton = split(pieces)
    if repeated := [name for name, n in collections.Counter(skeleton.names).items() if n > 1]:
      raise FnxError(f"two of the parts' arrays have the path {repeated[0]}; rename one")
    _fill(self, skeleton, (jnp.array(x) if isinstance(x, np.ndarray) else x for x in arrays))
    for pattern, tap in self.taps.items():
      if not isinstance(pattern, str) or not (callable(tap) or isinstance(tap, Read)):
        raise FnxError(f"the tap for {pattern!r} must be a function or a Read, under a name")
    for layer, mixer in self.mixers.items():
      if not _has(mixer, "start", "write", "read"):
        raise FnxError(f"the mixer for layer {layer} must have start, write and read")
    if self.drafter is not None and not _has(self.drafter, "start", "observe", "propose"):
      raise FnxError("the drafter must have start, observe and propose")

  @property
  def params(self) -> dict[str, Any]:
    """The parts' arrays, by their paths."""
    return dict(vars(self)["_params"])

  def given(self, params: Mapping[str, Any]) -> "Parts":
    """With any of its arrays that a model's parameters hold under `PARTS`."""
    arrays = [params.get(PARTS, {}).get(name, own) for name, own in self.params.items()]
    return jax.tree.unflatten(jax.tree.structure(self), arrays) if arrays else self

  @checked
  def save(self, path: UserPath) -> None:
    """Writes the parameters as a safetensors file. It holds no code."""
    part_files.write(path, self.params)

  @checked
  def load(self, path: UserPath) -> "Parts":
    """The same parts, with the parameters that `save` wrote."""
    return self.given({PARTS: jax.device_put(part_files.read(path, self.params))})

  @property
  def are_stock(self) -> bool:
    """Reading changes nothing, so it does not count."""
    return not self.changes_logits and self.acceptance is None and self.drafter is None

  @property
  def reads(self) -> dict[str, Read]:
    return {pattern: tap for pattern, tap in self.taps.items() if isinstance(tap, Read)}

  def with_reads(self, reads: Mapping[str, Read]) -> "Parts":
    """In place of its own."""
    patches = {pattern: tap for pattern, tap in self.taps.items() if pattern not in self.reads}
    return dataclasses.replace(self, taps={**patches, **reads}) if self.reads or reads else self

  @property
  def changes_logits(self) -> bool:
    has_patches = len(self.taps) > len(self.reads)
    has_own_mixer = any(mixer != DeltaRule() for mixer in self.mixers.values())
    return has_patches or has_own_mixer or any(map(self._is_own, _OF_ALL_LAYERS))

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
    return {pattern: tap for pattern, tap in self.taps.items() if matches(pattern, name)}


def _has(part: Any, *methods: str) -> bool:
  return all(hasattr(part, name) for name in methods)


def _fill(parts: Parts, skeleton: Skeleton, arrays: Iterable[Any]) -> Parts:
  """Nothing in it can be changed afterwards, since a compiled program would not notice."""
  params = dict(zip(skeleton.names, arrays, strict=True))
  pieces = skeleton.filled(params.values())
  pieces |= {name: types.MappingProxyType(pieces[name]) for name in ("mixers", "taps")}
  vars(parts).update(pieces, _params=params, _skeleton=skeleton)
  return parts


jax.tree_util.register_pytree_node(
  Parts,
  lambda parts: (parts.params.values(), vars(parts)["_skeleton"]),
  lambda skeleton, arrays: _fill(object.__new__(Parts), skeleton, arrays),
)
STOCK = Parts()


def with_optional_last(function: Callable[..., Any], count: int) -> Callable[..., Any]:
  """It takes `count` arguments. `function` gets the last only if it cannot be called without."""
  try:
    inspect.signature(function).bind(*[None] * (count - 1))
  except TypeError:
    return function
  except ValueError:  # it has no signature
    pass
  return lambda *arguments: function(*arguments[:-1])


def matches(pattern: str, name: str) -> bool:
  wanted = pattern.removeprefix("model.language_model.").split(".")
  own = name.removeprefix("model.language_model.").split(".")
  return len(wanted) == len(own) and all(map(fnmatch.fnmatchcase, own, wanted))
