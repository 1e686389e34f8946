"""The pieces of the model that can be replaced from outside.

Each is written for one token, in plain `jax.numpy`. The kernels run it as they run the stock
piece, so the contract holds with it. Only taps reach the draft head.
"""

import dataclasses
import fnmatch
import functools
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnx.config import LINEAR, Config
from fnx.errors import FnxError, check_integer
from fnx.ops.delta import delta_of, recall, remember
from fnx.validation.arguments import checked_fields


@dataclasses.dataclass(frozen=True)
class Site:
  """Where a part is running."""

  config: Config
  layer: int  # counted from 0


class Router(Protocol):
  def __call__(self, logits: jax.Array, site: Site) -> tuple[jax.Array, jax.Array]:
    """From the router's logits [E], the shares [K] and the ids [K] of the experts to run."""


class Selector(Protocol):
  def __call__(
    self, scores: jax.Array, blocks: jax.Array, position: jax.Array, site: Site
  ) -> jax.Array:
    """New scores [N] for some blocks of keys [N], given the indexer's. The highest are read."""


class Codec(Protocol):
  """How an array [heads, ...] is held between tokens."""

  def encode(self, values: jax.Array) -> Any:
    """Any pytree of arrays."""

  def decode(self, stored: Any) -> jax.Array: ...


class Token(NamedTuple):
  """What a layer has projected from one token. An attention layer has no decay and no beta."""

  query: jax.Array  # [heads, width]
  key: jax.Array  # [heads, width]; in attention, several query heads share each of these two
  value: jax.Array
  position: jax.Array
  log_decay: jax.Array | None = None  # [heads]
  beta: jax.Array | None = None  # [heads]


class Mixer(Protocol):
  """How a layer mixes tokens, between the checkpoint's own projections. Its state has one size."""

  def start(self, site: Site) -> Any:
    """One sequence's state, before any token."""

  def write(self, state: Any, token: Token) -> Any: ...

  def read(self, state: Any, token: Token) -> jax.Array:
    """The output [query heads, value width], from the state that the token has been written to."""


def top_k_router(logits: jax.Array, site: Site) -> tuple[jax.Array, jax.Array]:
  """The stock `Router`: the largest shares of a softmax over all the experts."""
  # It chooses by the logits, which the backward pass has bit for bit, and so chooses alike.
  best, experts = lax.top_k(logits, site.config.num_experts_per_tok)
  peak = lax.stop_gradient(best[0])
  shares = lax.exp(best - peak) / lax.exp(logits - peak).sum()
  return shares / shares.sum() if site.config.norm_topk_prob else shares, experts


def indexer_selector(
  scores: jax.Array, blocks: jax.Array, position: jax.Array, site: Site
) -> jax.Array:
  """The stock `Selector`: the indexer's own scores."""
  return scores


@dataclasses.dataclass(frozen=True)
class Unencoded:
  """The stock `Codec`."""

  def encode(self, values: jax.Array) -> jax.Array:
    return values

  def decode(self, stored: jax.Array) -> jax.Array:
    return stored


@dataclasses.dataclass(frozen=True)
class DeltaRule:
  """The stock `Mixer` of a DeltaNet layer. Its memory is held as the `codec` encodes it."""

  codec: Codec | None = None

  def start(self, site: Site) -> Any:
    config = site.config
    shape = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    return self._stored(jnp.zeros(shape, jnp.float32))

  def write(self, state: Any, token: Token) -> Any:
    if token.log_decay is None or token.beta is None:
      raise FnxError("the delta rule needs the decays of a DeltaNet layer")
    memory = self._memory(state)
    delta = delta_of(memory, token.key, token.value, token.log_decay, token.beta)
    return self._stored(remember(memory, token.key, delta, token.log_decay))

  def read(self, state: Any, token: Token) -> jax.Array:
    return recall(self._memory(state), token.query)

  def _stored(self, memory: jax.Array) -> Any:
    return self.codec.encode(memory) if self.codec else memory

  def _memory(self, state: Any) -> jax.Array:
    return self.codec.decode(state) if self.codec else state


@dataclasses.dataclass(frozen=True)
class Read:
  """A tap that changes nothing. `function` gets (name, positions [N], values [N, ...]).

  It is called on the host, for each sequence in each step. Drafts are among the tokens, and if one
  is rejected, its position comes again.
  """

  function: Callable[[str, np.ndarray, np.ndarray], None]


Tap = Callable[[jax.Array], jax.Array] | Read
_OF_ALL_LAYERS = "router", "selector", "cache_codec", "state_codec"


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Parts:
  """The defaults are the published model's pieces, and None stands for them too.

  `mixers` are by layer. `taps` are by an activation's name, in which * stands for one component.
  `acceptance` is a `fnx.speculative.Acceptance`.
  """

  router: Router | None = top_k_router
  selector: Selector | None = indexer_selector
  mixers: Mapping[int, Mixer] = dataclasses.field(default_factory=dict)
  cache_codec: Codec | None = Unencoded()
  state_codec: Codec | None = Unencoded()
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
    own = map(self.own, _OF_ALL_LAYERS)
    has_own_mixer = any(mixer != DeltaRule() for mixer in self.mixers.values())
    return bool(patches) or has_own_mixer or any(part is not None for part in own)

  def own(self, name: str) -> Any:
    """That part, or None if it is the stock one, for which there are faster kernels."""
    part = getattr(self, name)
    return None if part == getattr(Parts, name) else part

  def check_fit(self, config: Config) -> None:
    """A part that no layer would use is refused."""
    for layer in self.mixers:
      check_integer("the layer of a mixer", layer, 0, len(config.layer_types) - 1)
    stock = [kind == LINEAR for i, kind in enumerate(config.layer_types) if i not in self.mixers]
    for name, is_linear in (("state_codec", True), ("cache_codec", False), ("selector", False)):
      if self.own(name) is not None and is_linear not in stock:
        raise FnxError(f"no layer of this model would use the {name}")

  def mixer_at(self, site: Site) -> Mixer | None:
    """None for the layer's stock one."""
    if site.config.layer_types[site.layer] != LINEAR:
      return self.mixers.get(site.layer)
    mixer = self.mixers.get(site.layer, DeltaRule(self.own("state_codec")))
    return None if mixer in (DeltaRule(), DeltaRule(Unencoded())) else mixer

  def taps_at(self, name: str) -> dict[str, Tap]:
    return {pattern: tap for pattern, tap in self.taps.items() if _matches(pattern, name)}


STOCK = Parts()


def _matches(pattern: str, name: str) -> bool:
  wanted = pattern.removeprefix("model.language_model.").split(".")
  own = name.split(".")
  return len(wanted) == len(own) and all(map(fnmatch.fnmatchcase, own, wanted))
