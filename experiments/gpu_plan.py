"""What would a step launch on a card, and would it fit?

All of it is computed, with no GPU, for one request with room for 32,768 tokens. `mlx` and `fp8` are
on H100s. The GSQ-RCO files are on an RTX 4070 of 12 GB, with mapped experts and a draft head. A
round has three drafts. Handovers are those along each sequence's longest chain. The limits are the
tokens a second of decoding without drafts that each cost would allow alone, and that their sum
allows. They assume the card's rated bandwidth, 1.5 microseconds for a launch, 1 for a handover, and
25 GB/s for PCIe 4. The hit rates are published ones of the real model, for caches of that many
slots a layer, and for Strata on 24 GB. A 12 GB card has under 93 slots.
"""

import dataclasses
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
from experiments.support import offline_cards, published, published_gguf, report, runners
from experiments.support.downloads import DOWNLOADS
from experiments.support.offline_cards import H100, RTX_4070, Card
from fnx.engine import plan
from fnx.engine.steps import Fed, prefill_step, rounds_step
from fnx.memory.size_classes import CHUNK, STREAMED_CHUNK
from fnx.model import FlashNext, Params
from fnx.ops import Backend, Split
from fnx.ops.cuda.backend import Cuda
from fnx.ops.cuda.expert_cache import plane_bytes
from fnx.ops.mapped import Mapped
from fnx.ops.weights import as_weight
from fnx.ple.callback import SourceGather
from fnx.speculative import Decoder, MtpDrafter
from fnx.weights import Checkpoint, residence, sharding
from fnx.weights.tree import param_shapes

_LAYERS = flags.DEFINE_integer("layers", 48, "Of the published model; --quick is 4.", 4, 48)
_CARDS = flags.DEFINE_list(
  "cards", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"], "To build the kernels for."
)
_CONTEXT = 32_768
_DEPTH = 3
_FP8_BLOCK = 128
_PROGRAMS = "decode", "round", "prefill"
_ON_A_SMALL_CARD = "gsq-q2_0", "gsq-iq3_xxs"
# Published for the real model: of least recently used, by slots in a layer; and Strata's on 24 GB.
_HIT_RATES = {
  "93 slots": 0.43,
  "186 slots": 0.62,
  "279 slots": 0.72,
  "372 slots": 0.79,
  "Strata": 0.89,
}
# These three are assumed.
_PCIE_4_BYTES_PER_S = 25e9
_LAUNCH_S = 1.5e-6
_HANDOVER_S = 1e-6  # from one step of a sequence to the next


@dataclasses.dataclass(frozen=True)
class Setup:
  """Weights on cards. With a `cache_bytes`, the experts are mapped."""

  name: str
  config: fnx.Config
  params: Params  # as shapes
  card: Card = H100
  cards: int = 1
  cache_bytes: int | None = None

  @functools.cached_property
  def mesh(self) -> Mesh:
    return Mesh(np.array(offline_cards.devices(self.card, self.cards)), ("model",))


def on_a_small_card(name: str, config: fnx.Config, folder: Path) -> Setup:
  """A download's types with a draft head, placed as `fnx plan` would."""
  path = published_gguf.write(folder, config, DOWNLOADS[name], config.num_experts, only="norm")
  checkpoint = Checkpoint(path)
  usable = int(residence.GPU_SHARE * RTX_4070.memory_bytes)
  planned = plan(checkpoint, _CONTEXT, backend="cuda", weights="mapped", device_bytes=usable)
  pieces = residence.pieces(checkpoint.matrices(), param_shapes(checkpoint.config))
  experts = residence.tree_of(residence.map_experts(pieces, checkpoint.dtype))
  flat = traverse_util.flatten_dict(checkpoint.shapes()) | traverse_util.flatten_dict(experts)
  params = traverse_util.unflatten_dict(flat)
  return Setup(name, checkpoint.config, params, RTX_4070, 1, planned.expert_cache)


def traced(program: str, setup: Setup, backend: Backend) -> jax.stages.Traced:
  """The engine's own program for one request: "decode" has no drafter, and the others the head."""
  mesh = setup.mesh
  model = FlashNext(setup.config, published.BFLOAT16, backend=backend)
  gather = SourceGather.of(setup.config, mesh if setup.cards > 1 else None, backend)
  decoder = Decoder(model, drafter=None if program == "decode" else MtpDrafter(model))
  step: Any = functools.partial(rounds_step, decoder, gather, _DEPTH if decoder.drafter else 0)
  inputs: Any = [published.cursor(setup.config, _DEPTH)]
  if program == "prefill":
    step = functools.partial(prefill_step, decoder, gather, False)
    chunk = CHUNK if setup.cache_bytes is None else STREAMED_CHUNK
    inputs = [Fed(np.zeros((1, chunk), np.int32), np.zeros(1, np.int32))]
  inputs.append(np.zeros(1, np.int32))  # the row's source
  context = jax.eval_shape(functools.partial(decoder.start, 1, _CONTEXT))
  jitted = jax.jit(step, donate_argnums=1, out_shardings=NamedSharding(mesh, PartitionSpec()))
  return jitted.trace(_spread(setup.params, mesh), *_on([context, *inputs], mesh))


def _on(tree: Any, mesh: Mesh, *axes: str) -> Any:
  placed = NamedSharding(mesh, PartitionSpec(*axes))
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), tree)


def _spread(params: Any, mesh: Mesh) -> Any:
  def place(path: Any, weight: Any) -> Any:
    if sharding.shares(path, weight.shape, mesh.size) == 1:
      return _on(weight, mesh)
    return Split(_on(weight, mesh, "model"), mesh)

  return traverse_util.path_aware_map(place, params)


def planned(program: str, setup: Setup, backend: Backend) -> dict[str, Any]:
  with tempfile.TemporaryDirectory() as folder:
    began = time.perf_counter()
    trace = traced(program, setup, backend)
    options = backend.exact_options() | offline_cards.DUMP_OPTIONS | {"xla_dump_to": folder}
    executable = trace.lower().compile(options)
    seconds = time.perf_counter() - began
    graphs = offline_cards.count_graphs(Path(folder))
    fusions = offline_cards.resources_of_xla(Path(folder), setup.card)
  work = offline_cards.count_work(str(executable.as_text()))
  joined, handovers = offline_cards.count_steps(trace.jaxpr)
  memory: Any = executable.memory_analysis()
  # The engine holds the head even while a program that does not read it runs.
  weights = jax.tree.leaves(_spread(setup.params, setup.mesh))
  sizes = {
    "weights_gb": sum(
      math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in weights
    ),
    "state_gb": memory.output_size_in_bytes,
    "scratch_gb": memory.temp_size_in_bytes,
    "cache_gb": setup.cache_bytes or 0,
  }
  return {
    "weights": setup.name,
    "program": program,
    "cards": setup.cards,
    "launches": work["launches"],
    "kernels": work["launches"] + joined,
    "handovers": handovers,
    **{kind: work[kind] for kind in ("host_syncs", "waiting_loops")},
    "graphs": graphs,
    **{part: size / 1e9 for part, size in sizes.items()},
    "fits": sum(sizes.values()) <= residence.GPU_SHARE * setup.card.memory_bytes,
    "compile_s": seconds,
    "xla_kernels": fusions,
  }


def limits(setup: Setup, decode: dict[str, Any]) -> list[dict[str, Any]]:
  """Tokens a second that each cost would allow alone, and that their sum allows."""
  config = setup.config
  flat = traverse_util.flatten_dict(setup.params)
  stacks = (x for path, x in flat.items() if residence.is_mappable(path) and path[0] != "mtp")
  mapped = (x for stack in stacks for x in as_weight(stack).bases if isinstance(x, Mapped))
  routed = config.num_experts_per_tok * sum(sum(plane_bytes(each.stored)) for each in mapped)
  read = runners.bytes_per_step(config, setup.params) + routed
  rows = []
  for source, hits in _HIT_RATES.items() if routed else [("resident", 1.0)]:
    seconds = {
      "memory": read / setup.card.bytes_per_s,
      "launches": _LAUNCH_S * decode["launches"] + _HANDOVER_S * decode["handovers"],
      "pcie_4": (1 - hits) * routed / _PCIE_4_BYTES_PER_S,
    }
    seconds["all"] = sum(seconds.values())
    speeds = {f"{cost}_tok_s": 1 / each if each else None for cost, each in seconds.items()}
    rows.append({"weights": setup.name, "hit_rate": hits, "of": source, **speeds})
  return rows


def faults(plans: list[dict[str, Any]], kernels: list[dict[str, Any]]) -> list[str]:
  found = []
  for each in plans:
    name = f"the {each['program']} of {each['weights']}"
    # On a mesh, a conditional picks the one card that calls the table.
    if each["waiting_loops"] or each["host_syncs"] > 1 + (each["cards"] > 1):
      found.append(f"{name} waits for the host for more than the table")
    if not each["fits"]:
      found.append(f"{name} does not fit")
    kernels = kernels + each["xla_kernels"]
  return found + [f"{each['kernel']} spills registers" for each in kernels if each["spilled_bytes"]]


def chosen_config() -> fnx.Config:
  """Of --model only the shapes count: it is planned in every layout, whichever it is stored in."""
  report.refuse_with_model(_LAYERS)
  if report.MODEL.value:
    return report.checkpoint(draft_head=True).config
  return published.with_layers(4 if report.QUICK.value else _LAYERS.value)


def chosen_plans(config: fnx.Config, folder: Path) -> list[tuple[str, Setup]]:
  mlx = Setup("mlx", config, published.shapes(config, "mlx"))
  if report.QUICK.value:
    return [("round", mlx)]
  small = [on_a_small_card(name, config, folder / name) for name in _ON_A_SMALL_CARD]
  plans = [(program, setup) for setup in (mlx, *small) for program in _PROGRAMS]
  if config.hidden_size % _FP8_BLOCK or config.moe_intermediate_size % _FP8_BLOCK:
    print("These experts are no whole FP8 blocks, so that layout is left out.", file=sys.stderr)
    return plans
  fp8 = Setup("fp8", config, published.shapes(config, "fp8"), cards=4)
  return [*plans, ("round", fp8), ("prefill", fp8)]


def main() -> None:
  jax.config.update("jax_platforms", "cpu")
  config = chosen_config()
  offline_cards.devices(H100, 1)  # if the plugin is missing, say so before anything is built
  backend = Cuda("sm_90")
  cards = [backend.target] if report.QUICK.value else _CARDS.value
  builds = {card: Cuda(card).library.path for card in tqdm(cards, "building", leave=False)}
  kernels = [
    {"target": card, **row}
    for card, path in builds.items()
    for row in offline_cards.resources(path.with_suffix(".log").read_text())
  ]
  inexact = [
    f"the kernels for {card} use {instruction}"
    for card, path in builds.items()
    for instruction in offline_cards.inexact_instructions(path.with_suffix(".ptx").read_text())
  ]
  plans = []
  speeds = []
  with tempfile.TemporaryDirectory() as folder:
    for program, setup in tqdm(chosen_plans(config, Path(folder)), "compiling", leave=False):
      plans.append(planned(program, setup, backend))
      speeds += limits(setup, plans[-1]) if program == "decode" else []
  tables = {"kernels": kernels, "programs": plans, "limits": speeds}
  report.publish(tables, figures="computed", layers=len(config.layer_types), context=_CONTEXT)
  if found := faults(plans, kernels) + inexact:
    raise fnx.FnxError("; ".join(found))


if __name__ == "__main__":
  report.run(main)
