"""Running `Parts.taps`. They intercept the modules' calls, so the model knows nothing of them."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from fnx import ops
from fnx.errors import FnxError
from fnx.model.basics import CausalConv, Linear, Module, RMSNorm
from fnx.model.delta_net import GatedNorm
from fnx.model.flash_next import Params
from fnx.model.hyper_connection import StreamReducer
from fnx.model.moe import MixtureOfExperts
from fnx.model.parts import Parts, Read
from fnx.model.state import State
from fnx.model.step import Step

_TAPPED = Linear, RMSNorm, CausalConv, GatedNorm, MixtureOfExperts, StreamReducer
_BY_BLOCK = "k_layernorm"  # and so not by token

Notes = dict[tuple[str, ...], Any]  # what the modules have sown, by their paths
FactsOf = Callable[[jax.Array], Mapping[str, jax.Array]]


def apply(
  model: Module,
  params: Params,
  run: Callable[..., Any],
  state: State,
  step: Step,
  *arguments: Any,
  of_head: bool = False,
  noting: Any = None,
) -> tuple[Any, Notes]:
  """run(the bound model, state, step, *arguments), with the model's taps.

  Any `noting` asks for the notes, and is Flax's `capture_intermediates`.
  """
  mutable = ["taps"] if noting is None else ["taps", "intermediates"]
  options: Any = {"method": run, "mutable": mutable, "capture_intermediates": noting or False}
  with installed(model.parts, step.facts):
    outputs, sown = model.apply({"params": params}, state, step, *arguments, **options)
  _deliver(model.parts, sown.get("taps", {}), step, of_head)
  return outputs, traverse_util.flatten_dict(sown.get("intermediates", {}))


def installed(parts: Parts, facts_of: FactsOf) -> contextlib.AbstractContextManager[None]:
  intercept = functools.partial(_intercept, functools.partial(_tapped, parts, facts_of))
  return nn.intercept_methods(intercept) if parts.taps else contextlib.nullcontext()


def _intercept(tap: Callable[..., Any], call: Any, args: Any, kwargs: Any, context: Any) -> Any:
  module = context.module
  output = call(*args, **kwargs)
  match context.method_name:
    case "named":
      return tap(module, output, args[0])
    case "feed_forward":
      return tap(module, output)
    case "route":
      experts = tap(module, output[1], "gate.experts")
      is_patched = experts is not output[1]
      return module.ops.reroute(module.site, args[0], output, experts) if is_patched else output
    case "__call__" if isinstance(module, _TAPPED) and module.name != _BY_BLOCK:
      return (
        (tap(module, output[0]), output[1]) if isinstance(output, tuple) else tap(module, output)
      )
  return output


def _tapped(parts: Parts, facts_of: FactsOf, module: Module, values: jax.Array, *name: str) -> Any:
  full_name = re.sub(r"\blayers_", "layers.", ".".join((*module.path, *name)))
  taps = parts.taps_at(full_name).values()
  for patch in (tap for tap in taps if not isinstance(tap, Read)):
    with ops.fallbacks.part(f"the tap on {full_name}"):
      patched = module.ops.at_sites(_taking_a_site(patch), module.site, facts_of(values), values)
    if patched.shape != values.shape:
      own, wanted = (list(x.shape[2:]) for x in (patched, values))
      raise FnxError(f"the tap on {full_name} must return the shape {wanted}, not {own}")
    values = patched.astype(values.dtype)
  if taps:
    module.sow("taps", full_name, values)  # a callback here would run again in a backward pass
  return values


def _taking_a_site(patch: Callable[..., Any]) -> Callable[..., Any]:
  """A tap gets the site only if it cannot be called without."""
  try:
    inspect.signature(patch).bind(None)
  except TypeError:
    return patch
  except ValueError:  # it has no signature
    pass
  return lambda values, _: patch(values)


def _deliver(parts: Parts, sown: Mapping[str, Any], step: Step, of_head: bool) -> None:
  tapped = {path[-1]: x for path, (x,) in traverse_util.flatten_dict(sown).items()}
  met = {pattern for name in tapped for pattern in parts.taps_at(name)}
  for pattern in parts.taps.keys() - met:
    if pattern.startswith("mtp.") == of_head:
      raise FnxError(f"no activation is named {pattern}; docs/porting.md lists the names")
  for name, values in tapped.items():
    positions = step.facts(values)["position"]
    counts = jnp.minimum(step.counts, values.shape[1])
    for tap in parts.taps_at(name).values():
      if isinstance(tap, Read):
        jax.debug.callback(functools.partial(_read, tap, name), positions, counts, values)


def _read(tap: Read, name: str, *arrays: Any) -> None:
  for positions, count, values in zip(*map(np.asarray, arrays), strict=True):
    if count:
      tap.function(name, positions[:count].copy(), values[:count].copy())
