"""What would a step launch on an H100, and would it fit? It needs no GPU, and runs nothing."""

import functools
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import fnx
from experiments import offline_h100, published, report
from fnx.engine.steps import prefill_step, round_step
from fnx.model import FlashNext
from fnx.ops import Backend, Split
from fnx.ops.cuda.backend import Cuda
from fnx.ple.callback import SourceGather
from fnx.speculative import Decoder, MtpDrafter
from fnx.weights import sharding
from fnx.weights.residence import GPU_SHARE

_LAYERS = flags.DEFINE_integer("layers", 48, "Of the published model; --quick is 4.", 4, 48)
_CARDS = flags.DEFINE_list(
  "cards", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"], "To build the kernels for."
)
_CONTEXT = 32_768
_CHUNK = 512
_DEPTH = 3
_FP8_BLOCK = 128
# By name: the program, the layout and the number of cards.
_PLANS = {
  "decode": ("decode", "mlx", 1),
  "round": ("round", "mlx", 1),
  "prefill": ("prefill", "mlx", 1),
  "fp8_round_on_4": ("round", "fp8", 4),
  "fp8_prefill_on_4": ("prefill", "fp8", 4),
}


def compiled(
  program: str, config: fnx.Config, backend: Backend, layout: str, cards: int, dump: Path
) -> jax.stages.Compiled:
  """The engine's own program for one request: "decode" has no drafter, and the others the head."""
  mesh = _mesh(cards)
  model = FlashNext(config, published.BFLOAT16, backend=backend)
  gather = SourceGather.of(config, mesh if cards > 1 else None, backend)
  decoder = Decoder(model, drafter=None if program == "decode" else MtpDrafter(model))
  step: Any = functools.partial(round_step, decoder, gather, _DEPTH if decoder.drafter else 0)
  inputs: Any = [published.cursor(config, _DEPTH)]
  if program == "prefill":
    step = functools.partial(prefill_step, decoder, gather, False)
    inputs = [np.zeros((1, _CHUNK), np.int32), np.zeros(1, np.int32)]
  inputs.append(np.zeros(1, np.int32))  # the row's source
  context = jax.eval_shape(functools.partial(decoder.start, 1, _CONTEXT))
  arguments = _spread(published.shapes(config, layout), mesh), *_on([context, *inputs], mesh)
  jitted = jax.jit(step, donate_argnums=1, out_shardings=NamedSharding(mesh, PartitionSpec()))
  options = backend.exact_options() | offline_h100.DUMP_OPTIONS
  return jitted.lower(*arguments).compile(options | {"xla_dump_to": str(dump)})


def _mesh(cards: int) -> Mesh:
  return Mesh(np.array(offline_h100.cards(cards)), ("model",))


def _on(tree: Any, mesh: Mesh, *axes: str) -> Any:
  placed = NamedSharding(mesh, PartitionSpec(*axes))
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), tree)


def _spread(params: Any, mesh: Mesh) -> Any:
  def place(path: Any, weight: Any) -> Any:
    if sharding.shares(path, weight.shape, mesh.size) == 1:
      return _on(weight, mesh)
    return Split(_on(weight, mesh, "model"), mesh)

  return traverse_util.path_aware_map(place, params)


def planned(name: str, config: fnx.Config, backend: Backend) -> dict[str, Any]:
  program, layout, cards = _PLANS[name]
  with tempfile.TemporaryDirectory() as folder:
    began = time.perf_counter()
    executable = compiled(program, config, backend, layout, cards, Path(folder))
    seconds = time.perf_counter() - began
    graphs = offline_h100.count_graphs(Path(folder))
    fusions = offline_h100.resources_of_xla(Path(folder))
  work = offline_h100.count_work(str(executable.as_text()))
  memory: Any = executable.memory_analysis()
  # The engine holds the head even while a program that does not read it runs.
  weights = jax.tree.leaves(_spread(published.shapes(config, layout), _mesh(cards)))
  sizes = {
    "weights_gb": sum(
      math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in weights
    ),
    "state_gb": memory.output_size_in_bytes,
    "scratch_gb": memory.temp_size_in_bytes,
  }
  return {
    **{kind: work[kind] for kind in ("launches", "host_syncs", "waiting_loops")},
    "graphs": graphs,
    **{part: size / 1e9 for part, size in sizes.items()},
    "fits": sum(sizes.values()) <= GPU_SHARE * offline_h100.MEMORY_BYTES,
    "compile_s": seconds,
    "xla_kernels": fusions,
  }


def faults(plans: dict[str, dict[str, Any]], kernels: list[dict[str, Any]]) -> list[str]:
  found = []
  for name, plan in plans.items():
    # On a mesh, a conditional picks the one card that calls the table.
    if plan["waiting_loops"] or plan["host_syncs"] > 1 + (_PLANS[name][2] > 1):
      found.append(f"{name} waits for the host for more than the table")
    if not plan["fits"]:
      found.append(f"{name} does not fit")
    kernels = kernels + plan["xla_kernels"]
  return found + [f"{each['kernel']} spills registers" for each in kernels if each["spilled_bytes"]]


def chosen_config() -> fnx.Config:
  """Of --model only the shapes count: it is planned in both layouts, whichever it is stored in."""
  report.refuse_with_model(_LAYERS)
  if report.MODEL.value:
    return report.checkpoint(draft_head=True).config
  return published.with_layers(4 if report.QUICK.value else _LAYERS.value)


def chosen_plans(config: fnx.Config) -> list[str]:
  if report.QUICK.value:
    return ["round"]
  if config.hidden_size % _FP8_BLOCK or config.moe_intermediate_size % _FP8_BLOCK:
    print("These experts are no whole FP8 blocks, so that layout is left out.", file=sys.stderr)
    return [name for name, (_, layout, _) in _PLANS.items() if layout != "fp8"]
  return list(_PLANS)


def main() -> None:
  jax.config.update("jax_platforms", "cpu")
  config = chosen_config()
  offline_h100.cards(1)  # if the plugin is missing, say so before anything is built
  backend = Cuda("sm_90")
  cards = [backend.target] if report.QUICK.value else _CARDS.value
  builds = {card: Cuda(card).library.path for card in tqdm(cards, "building", leave=False)}
  kernels = [
    {"target": card, **row}
    for card, path in builds.items()
    for row in offline_h100.resources(path.with_suffix(".log").read_text())
  ]
  inexact = [
    f"the kernels for {card} use {instruction}"
    for card, path in builds.items()
    for instruction in offline_h100.inexact_instructions(path.with_suffix(".ptx").read_text())
  ]
  names = tqdm(chosen_plans(config), "compiling", leave=False)
  plans = {name: planned(name, config, backend) for name in names}
  layers = len(config.layer_types)
  report.show([{"program": name, **plan} for name, plan in plans.items()])
  facts: dict[str, Any] = {"figures": "computed", "layers": layers, "context": _CONTEXT, **plans}
  report.publish({"kernels": kernels}, **facts)
  if found := faults(plans, kernels) + inexact:
    raise fnx.FnxError("; ".join(found))


if __name__ == "__main__":
  report.run(main)
