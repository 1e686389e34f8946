"""Noticing that something which a part closes over has changed, as compiled programs never would.

Each part is traced by itself, wherever the model calls it. That takes milliseconds for a place.
"""

import dataclasses
import functools
import re
import types
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.extend import core

from fnx.model import STOCK, FlashNext, Params, forward, forward_draft, initial_state
from fnx.model.parts import with_optional_last
from fnx.model.state import initial_draft_state
from fnx.ops.skeletons import Skeleton, split
from fnx.speculative import Verification
from fnx.weights.tree import param_shapes

_CODEC = "encode", "decode"
Call = Callable[..., Any]  # of a part and its arguments


class PartWatch:
  def __init__(self, model: FlashNext) -> None:
    self._model = model
    self._traces: dict[Hashable, tuple[Callable[[], Any], Hashable]] = {}
    self.reads_is_reply = False
    if model.parts.changes_logits:
      sizes = param_shapes(model.config)
      shapes = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in sizes.items()}
      jax.eval_shape(self._run_one_token, traverse_util.unflatten_dict(shapes))

  def has_changed(self) -> bool:
    return any(_summary(trace()) != summary for trace, summary in list(self._traces.values()))

  def note_round(self, depth: int) -> None:
    """An acceptance rule has other arguments at each depth."""
    if (rule := self._model.parts.acceptance) and depth:
      ids = np.zeros((1, depth), np.int32)
      chances = np.broadcast_to(np.float32(0), (1, depth, self._model.config.vocab_size))
      self._note(_judge, rule, ids, chances, np.zeros((1, 2), np.uint32))

  def _run_one_token(self, params: Params) -> None:
    model = self._model.clone(exact=False, dtype=np.float32, parts=self._noting_parts())
    config = model.config
    tokens = jnp.zeros((1, 1), jnp.int32)
    gathered = jnp.zeros((1, 1, len(config.ple_layer_ids), config.ple_embed_dim)), jnp.ones(1, bool)
    _, trail = forward(model, params, initial_state(model, 1, 1), tokens, lambda *_: gathered)
    if config.mtp_num_hidden_layers and any(name.startswith("mtp.") for name in model.parts.taps):
      forward_draft(model, params, initial_draft_state(model, 1, 1), trail.streams[-1], tokens)

  def _noting_parts(self) -> Any:
    parts = self._model.parts.with_reads({})

    def noting(call: Call, part: Any) -> Callable[..., Any]:
      def run(*arguments: Any) -> Any:
        self._note(call, part, *arguments)
        return call(part, *arguments)

      return run

    def with_methods(part: Any, *names: str) -> Any:
      return types.SimpleNamespace(**{name: noting(_method(name), part) for name in names})

    def tap(part: Any) -> Any:
      run = noting(_patch, part)
      return lambda values, site: run(values, site)

    noted = {
      "router": noting(_method("__call__"), parts.router),
      "selector": noting(_method("__call__"), parts.selector),
      "cache_codec": with_methods(parts.cache_codec, *_CODEC),
      "state_codec": with_methods(parts.state_codec, *_CODEC),
    }
    return dataclasses.replace(
      parts,
      mixers={i: with_methods(x, "start", "write", "read") for i, x in parts.mixers.items()},
      taps={pattern: tap(part) for pattern, part in parts.taps.items()},
      **{name: x for name, x in noted.items() if getattr(parts, name) != getattr(STOCK, name)},
    )

  def _note(self, call: Call, part: Any, *arguments: Any) -> None:
    arrays, skeleton = split((part, arguments))
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    if (key := (call, skeleton, shapes)) not in self._traces:
      trace = functools.partial(_trace, *key)
      self._traces[key] = trace, _summary(traced := trace())
      inputs = zip(skeleton.names, traced.jaxpr.invars, strict=True)
      flags = [variable for name, variable in inputs if name.endswith(".is_reply")]
      self.reads_is_reply |= any(x is flag for x in _operands(traced.jaxpr) for flag in flags)


@functools.cache
def _method(name: str) -> Call:
  return lambda part, *arguments: getattr(part, name)(*arguments)


def _patch(part: Any, *arguments: Any) -> Any:
  return with_optional_last(part, 2)(*arguments)


def _judge(rule: Any, ids: jax.Array, chances: jax.Array, seeds: jax.Array) -> Any:
  return rule(Verification(ids, ids, chances, lambda: chances, ids, seeds, "xla"))


def _trace(call: Call, skeleton: Skeleton, shapes: tuple[Any, ...]) -> Any:
  def run(*arrays: jax.Array) -> Any:  # a new function each time, since JAX keeps traces by it
    part, arguments = skeleton.filled(arrays)
    return call(part, *arguments)

  return jax.make_jaxpr(run)(*shapes)


def _summary(traced: Any) -> Hashable:
  without_addresses = re.sub(r"0x[0-9a-f]+", "", str(traced))
  return without_addresses, *map(_checksum, _constants(traced))


def _operands(jaxpr: Any) -> list[Any]:
  return [*(x for equation in jaxpr.eqns for x in equation.invars), *jaxpr.outvars]


def _constants(traced: Any) -> Iterator[Any]:
  yield from getattr(traced, "consts", ())
  jaxpr = getattr(traced, "jaxpr", traced)
  yield from (x.val for x in _operands(jaxpr) if isinstance(x, core.Literal))
  for inner in jax.tree.leaves([dict(equation.params) for equation in jaxpr.eqns]):
    if hasattr(inner, "eqns"):
      yield from _constants(inner)


def _checksum(constant: Any) -> int:
  is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
  values = np.ravel(np.asarray(jax.random.key_data(constant) if is_key else constant))
  return zlib.crc32(values.view(np.uint8).data)
