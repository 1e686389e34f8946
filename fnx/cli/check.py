"""Run the exactness contract on this machine's back end."""

import jax
from absl import flags

from fnx.cli import ideas, inputs
from fnx.diagnostics import Outcome, bits, check_bits, check_contract, check_reference
from fnx.engine import Engine
from fnx.errors import FnxError
from fnx.ops import resolve_backend
from fnx.weights import read


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_model_flags(values)
  flags.DEFINE_integer("mesh", None, "Spread the weights over this many devices.", 1, None, values)
  inputs.define_weights_flag(values)
  inputs.define_backend_flag(values)
  ideas.define_idea_flag(values)
  flags.DEFINE_bool("reference", True, "Check rule 3 too, which loads float32 weights.", values)


def run(values: flags.FlagValues) -> None:
  backend = resolve_backend(values.backend)
  parts = ideas.given(values)
  options = inputs.checkpoint_options(values) | {"weights": values.weights}
  weights = read(values.model, mesh=values.mesh, **options)
  print(
    f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {weights.dtype.name}, {backend}\n"
  )
  passed = [_show(outcome) for outcome in check_contract(weights, backend, parts)]
  outside = bits.in_xla(Engine(weights, backend=backend, parts=parts))
  del weights  # two copies may not fit
  if values.reference and parts and parts.changes_logits:
    print("skip  rule 3  the reference decoder computes the published model, not this idea")
  elif values.reference:
    options["dtype"] = "float32"
    passed.append(_show(check_reference(read(values.model, mesh=values.mesh, **options), backend)))
  hashed = [_show(outcome) for outcome in check_bits(backend)]
  for reason in outside if hashed else [f"{backend} has bits of its own", *outside]:
    print(f"skip  rule 4  {reason}")
  passed += hashed
  if not all(passed):
    raise FnxError(f"{passed.count(False)} of {len(passed)} checks failed")


def _show(outcome: Outcome) -> bool:
  verdict = "pass" if outcome.passed else "FAIL"
  print(f"{verdict}  rule {outcome.rule}  {outcome.claim:52}{outcome.detail}", flush=True)
  return outcome.passed
