"""The pieces of the model that can be replaced from outside.

Each is written for one token, in plain `jax.numpy`. fnx runs it in loops of one fixed shape, so the
contract holds with it, on every back end. Only taps reach the draft head.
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

from fnx.config import LINEAR, Config
from fnx.errors import FnxError, check_integer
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


@dataclasses.dataclass(frozen=True)
class DeltaRule:
  """The stock recurrence as a `Mixer`, to build on. With a `codec`, its memory is held encoded."""

  codec: Codec | None = None

  def start(self, site: Site) -> Any:
    config = site.config
    shape = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    return self._stored(jnp.zeros(shape, jnp.float32))

  def write(self, state: Any, token: Token) -> Any:
    if token.log_decay is None or token.beta is None:
      raise FnxError("the delta rule needs the decays of a DeltaNet layer")
    memory = jnp.exp(token.log_decay)[:, None, None] * self._memory(state)
    recalled = (token.key[:, :, None] * memory).sum(1)
    delta = token.beta[:, None] * (token.value - recalled)
    return self._stored(memory + token.key[:, :, None] * delta[:, None, :])

  def read(self, state: Any, token: Token) -> jax.Array:
    return (token.query[:, :, None] * self._memory(state)).sum(1)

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


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Parts:
  """What is left at None is the published model's.

  `mixers` are by layer. `taps` are by an activation's name, in which * stands for one component.
  `acceptance` is a `fnx.speculative.Acceptance`.
  """

  router: Router | None = None
  selector: Selector | None = None
  mixers: Mapping[int, Mixer] = dataclasses.field(default_factory=dict)
  cache_codec: Codec | None = None
  state_codec: Codec | None = None
  taps: Mapping[str, Tap] = dataclasses.field(default_factory=dict)
  acceptance: Callable[..., Any] | None = None

  def __post_init__(self) -> None:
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
    own = self.router, self.selector, self.cache_codec, self.state_codec
    return bool(patches or self.mixers) or any(part is not None for part in own)

  def check_fit(self, config: Config) -> None:
    """A part that no layer would use is refused."""
    for layer in self.mixers:
      check_integer("the layer of a mixer", layer, 0, len(config.layer_types) - 1)
    stock = [kind == LINEAR for i, kind in enumerate(config.layer_types) if i not in self.mixers]
    for name, is_linear in (("state_codec", True), ("cache_codec", False), ("selector", False)):
      if getattr(self, name) is not None and is_linear not in stock:
        raise FnxError(f"no layer of this model would use the {name}")

  def mixer_at(self, site: Site) -> Mixer | None:
    is_coded = self.state_codec is not None and site.config.layer_types[site.layer] == LINEAR
    return self.mixers.get(site.layer, DeltaRule(self.state_codec) if is_coded else None)

  def taps_at(self, name: str) -> dict[str, Tap]:
    return {pattern: tap for pattern, tap in self.taps.items() if _matches(pattern, name)}


STOCK = Parts()


def _matches(pattern: str, name: str) -> bool:
  wanted = pattern.removeprefix("model.language_model.").split(".")
  own = name.split(".")
  return len(wanted) == len(own) and all(map(fnmatch.fnmatchcase, own, wanted))
