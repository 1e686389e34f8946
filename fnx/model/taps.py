"""Taps and replayed routing. They intercept the modules' calls, so the model knows of neither."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from fnx import ops
from fnx.errors import FnxError
from fnx.model import readings
from fnx.model.basics import CausalConv, Linear, Module, RMSNorm
from fnx.model.delta_net import GatedNorm
from fnx.model.flash_next import Params
from fnx.model.hyper_connection import StreamReducer
from fnx.model.moe import MixtureOfExperts
from fnx.model.parts import Parts, Read, with_optional_last
from fnx.model.readings import Notes
from fnx.model.state import State
from fnx.model.step import Step
from fnx.ops.parts import top_k_router

_TAPPED = Linear, RMSNorm, CausalConv, GatedNorm, MixtureOfExperts, StreamReducer
_BY_BLOCK = "k_layernorm"  # and so not by token

FactsOf = Callable[[jax.Array], Mapping[str, jax.Array]]


def apply(
  model: Module,
  params: Params,
  run: Callable[..., Any],
  state: State,
  step: Step,
  *arguments: Any,
  of_head: bool = False,
  noting: Any = False,
) -> tuple[Any, Notes]:
  """run(the bound model, state, step, *arguments), with the model's taps, and what it has sown.

  `noting` adds modules' outputs to those notes, as Flax's `capture_intermediates`.
  """
  parts = model.parts.given(params)
  model = model.clone(parts=parts)
  mutable = ["taps", "intermediates"]
  options: Any = {"method": run, "mutable": mutable, "capture_intermediates": noting}
  with installed(parts, step.facts, step.replay is not None):
    outputs, sown = model.apply({"params": params}, state, step, *arguments, **options)
  notes = traverse_util.flatten_dict(sown.get("intermediates", {}))
  _deliver(model, sown.get("taps", {}), notes, step, of_head)
  return outputs, notes


def installed(
  parts: Parts, facts_of: FactsOf, replays: bool = False
) -> contextlib.AbstractContextManager[None]:
  intercept = functools.partial(_intercept, functools.partial(_tapped, parts, facts_of))
  return nn.intercept_methods(intercept) if parts.taps or replays else contextlib.nullcontext()


def _intercept(tap: Callable[..., Any], call: Any, args: Any, kwargs: Any, context: Any) -> Any:
  module = context.module
  output = call(*args, **kwargs)
  match context.method_name:
    case "named":
      return tap(module, output, args[0])
    case "feed_forward":
      return tap(module, output)
    case "route":
      experts = tap(module, _replayed(module, output[1], args[1]), "gate.experts")
      is_patched = experts is not output[1]
      return module.ops.reroute(module.site, args[0], output, experts) if is_patched else output
    case "__call__" if isinstance(module, _TAPPED) and module.name != _BY_BLOCK:
      return (
        (tap(module, output[0]), output[1]) if isinstance(output, tuple) else tap(module, output)
      )
  return output


def _replayed(module: Module, chosen: jax.Array, step: Step) -> jax.Array:
  if step.replay is None:
    return chosen
  if module.parts.router is not top_k_router:
    raise FnxError(
      "only the stock router can give a share to experts that it did not choose;"
      " to change the routing under a replay, tap the logits, layers.*.mlp.gate"
    )
  recorded = step.of_tokens_in(chosen, step.replay[:, :, module.layer].astype(chosen.dtype))
  return jnp.where((recorded == readings.NO_EXPERT).all(-1, keepdims=True), chosen, recorded)


def _tapped(parts: Parts, facts_of: FactsOf, module: Module, values: jax.Array, *name: str) -> Any:
  full_name = readings.name_of(*module.path, *name)
  taps = parts.taps_at(full_name).values()
  for patch in (tap for tap in taps if not isinstance(tap, Read)):
    with ops.fallbacks.part(f"the tap on {full_name}"):
      at_a_site = with_optional_last(patch, 2)
      patched = module.ops.at_sites(at_a_site, module.site, facts_of(values), values)
    if patched.shape != values.shape:
      own, wanted = (list(x.shape[2:]) for x in (patched, values))
      raise FnxError(f"the tap on {full_name} must return the shape {wanted}, not {own}")
    values = patched.astype(values.dtype)
  if taps:
    # A callback here would run again in a backward pass. The bare name may be a module's.
    module.sow("taps", f"@{full_name}", values)
  return values


def _deliver(
  model: Module, sown: Mapping[str, Any], notes: Notes, step: Step, of_head: bool
) -> None:
  parts = model.parts
  tapped = {path[-1][1:]: x for path, (x,) in traverse_util.flatten_dict(sown).items()}
  met = {pattern for name in tapped for pattern in parts.taps_at(name)}
  for name in readings.names_in(notes, of_head):
    if reads := parts.taps_at(name).keys() & parts.reads.keys():
      tapped[name] = readings.reading(model, step, notes, name)
      met |= reads
  for pattern in parts.taps.keys() - met:
    if pattern.startswith("mtp.") == of_head:
      raise FnxError(
        f"no activation is named {pattern} among those that this tap can reach here;"
        " see docs/porting.md"
      )
  for name, values in tapped.items():
    positions = step.facts(values)["position"]
    counts = jnp.minimum(step.counts, values.shape[1])
    for tap in parts.taps_at(name).values():
      if isinstance(tap, Read):
        jax.debug.callback(functools.partial(_read, tap, name), positions, counts, values)


def _read(tap: Read, name: str, *arrays: Any) -> None:
  function = with_optional_last(tap.function, 4)
  for row, (positions, count, values) in enumerate(zip(*map(np.asarray, arrays), strict=True)):
    if count:
      function(name, positions[:count].copy(), values[:count].copy(), row)
