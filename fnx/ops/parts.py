"""The pieces of the model that can be replaced, and the stock one of each.

Each is written for one token, in plain `jax.numpy`. `replaceable.py` has the ops that run them.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from fnx.config import Config
from fnx.errors import FnxError
from fnx.ops.delta import delta_of, recall, remember


@dataclasses.dataclass(frozen=True)
class Site:
  """Where a part is running. Only a router and a tap are told of the token."""

  config: Config
  layer: int  # counted from 0, or -1 outside the layers
  position: Any = None  # the token's index in its sequence
  token: Any = None  # its id
  is_reply: Any = None  # whether the model drew it, or else it is the prompt's


class Router(Protocol):
  """Chooses a token's routed experts."""

  def __call__(self, logits: jax.Array, site: Site) -> tuple[jax.Array, jax.Array]:
    """From the router's logits [E], the shares [K] and the ids [K] of the experts to run."""


class Selector(Protocol):
  """Decides which blocks of keys a token attends to."""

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
  return shares_of(best, logits, best[0], site), experts


def shares_of(chosen: jax.Array, logits: jax.Array, peak: jax.Array, site: Site) -> jax.Array:
  """Of the experts whose logits are `chosen` [K]. `peak` is the largest of all."""
  peak = lax.stop_gradient(peak)
  shares = lax.exp(chosen - peak) / lax.exp(logits - peak).sum()
  return shares / shares.sum() if site.config.norm_topk_prob else shares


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

  codec: Any = None

  def __post_init__(self) -> None:
    object.__setattr__(self, "codec", self.codec or Unencoded())

  def start(self, site: Site) -> Any:
    config = site.config
    shape = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    return self.codec.encode(jnp.zeros(shape, jnp.float32))

  def write(self, state: Any, token: Token) -> Any:
    if token.log_decay is None or token.beta is None:
      raise FnxError("the delta rule needs the decays of a DeltaNet layer")
    memory = self.codec.decode(state)
    delta = delta_of(memory, token.key, token.value, token.log_decay, token.beta)
    return self.codec.encode(remember(memory, token.key, delta, token.log_decay))

  def read(self, state: Any, token: Token) -> jax.Array:
    return recall(self.codec.decode(state), token.query)


jax.tree_util.register_dataclass(Site, ("position", "token", "is_reply"), ("config", "layer"))
jax.tree_util.register_dataclass(DeltaRule, ("codec",), ())
