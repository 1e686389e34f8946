"""Compiling for a card that is not there, and counting what the program would launch."""

import collections
import functools
import operator
import re
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

import fnx
from fnx.kernels import build
from fnx.ops.cuda.launches import LAUNCH


class Card(NamedTuple):
  name: str
  capability: tuple[int, int]
  memory_bytes: int
  bytes_per_s: float
  multiprocessors: int
  shared_bytes: int  # of a multiprocessor
  threads: int  # likewise

  @property
  def target(self) -> str:
    return "sm_90a" if self.capability == (9, 0) else "sm_{}{}".format(*self.capability)

  @property
  def description(self) -> str:
    """As in XLA's `h100_sxm.txtpb`. Below CUDA 12.3, XLA forms fewer graphs."""
    major, minor = self.capability
    features = "feature_extension: ACCELERATED_FEATURES" if self.target.endswith("a") else ""
    return f"""
      gpu_device_info {{
        threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {self.threads}
        shared_memory_per_block: 49152 shared_memory_per_block_optin: {self.shared_bytes - 1024}
        shared_memory_per_core: {self.shared_bytes} core_count: {self.multiprocessors}
        fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 37748736
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: {self.bytes_per_s:.0f} device_memory_size: {self.memory_bytes}
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
      }}
      platform_name: "CUDA"
      dnn_version_info {{ major: 9 minor: 12 }}
      device_description_str: "NVIDIA {self.name}"
    """


H100 = Card("H100 80GB HBM3", (9, 0), 84_942_979_072, 3352e9, 132, 228 * 1024, 2048)
# Of its 12 GiB, the driver keeps some.
RTX_4070 = Card("GeForce RTX 4070", (8, 9), 11_800 * 2**20, 504e9, 46, 100 * 1024, 1536)
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_CALLERS = "while", "conditional", "call"
DUMP_OPTIONS = {"xla_dump_emitter_re": "ptx"}


def devices(card: Card, count: int) -> list[jax.Device]:
  try:
    found = topologies.get_topology_desc(
      card.target, "cuda", target_config=card.description, topology=f"1x1x{count}"
    )
  except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
    raise fnx.FnxError(f"this needs JAX's CUDA plugin, from the `plan` extra: {error}") from error
  return found.devices


def count_work(hlo: str) -> collections.Counter[str]:
  """The "launches", "host_syncs" and "waiting_loops" of one run of a compiled program's text.

  A loop whose trips XLA knows is multiplied out. Any other waits for the host before each trip and
  after the last, and counts as one trip. A conditional waits once, and its longest branch counts.
  """
  computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

  def work_of(computation: str) -> collections.Counter[str]:
    work: collections.Counter[str] = collections.Counter()
    for opcode, rest in re.findall(r" = .*? ([a-z-]+)\((.*)", computations[computation]):
      called = re.findall(r"%([\w.-]+)", rest.partition("),")[2].partition("metadata=")[0])
      inner = [work_of(name) for name in called] if opcode in _CALLERS else []
      if opcode == "while" and (trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)):
        work.update({kind: int(trips[1]) * n for kind, n in inner[-1].items()})
      elif opcode == "while":
        work += inner[0] + inner[0] + inner[1] + collections.Counter(host_syncs=2, waiting_loops=1)
      elif opcode == "conditional":
        work += functools.reduce(operator.or_, inner) + collections.Counter(host_syncs=1)
      elif opcode == "call":
        work += inner[0]
      elif opcode not in _FREE and not opcode.endswith("-done"):
        work.update(launches=1, host_syncs=int('target="fnx_call_host' in rest))
    return work

  return work_of(re.findall(r"^ENTRY %(\S+)", hlo, re.M)[0])


def count_steps(jaxpr: Any) -> tuple[int, int]:
  """Beyond one for each sequence: the kernels in them, and those along their longest chains."""
  kernels = chained = 0
  launches = (each.params["launch"] for each in jaxpr.eqns if each.primitive is LAUNCH)
  for launch in (each for each in launches if each.kernel == "Sequence"):
    fields = launch.library.layouts["Sequence"].fields
    places = [fields["count"], *(step["waits"] for step in fields["steps"])]
    integers = np.frombuffer(launch.arguments, np.int32)
    count, *waits = (int(integers[int(place.split()[0]) // 4]) for place in places)
    depths: list[int] = []
    for mask in waits[:count]:
      depths.append(1 + max((x for i, x in enumerate(depths) if mask >> i & 1), default=0))
    kernels += count - 1
    chained += max(depths) - 1
  return kernels, chained


def count_graphs(dump: Path) -> int:
  """XLA writes this file only if it has formed any."""
  files = dump.glob("*thunk_sequence_after_thunk_passes.txt")
  return sum(len(re.findall(r"^ *\d+: kCommandBuffer", x.read_text(), re.M)) for x in files)


def resources(log: str) -> list[dict[str, Any]]:
  """Of each kernel, from what `ptxas -v` said."""
  pattern = (
    r"Compiling entry function '(?:_ZN3fnx4cuda3runINS0_\d+)?(\w+?)(?:EEEv\w*)?'.*?"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads.*?"
    r"Used (\d+) registers"
  )
  return [
    {
      "kernel": name,
      "registers": int(registers),
      "stack_bytes": int(stack),
      "spilled_bytes": int(stores) + int(loads),
    }
    for name, stack, stores, loads, registers in sorted(re.findall(pattern, log, re.S))
  ]


def inexact_instructions(ptx: str) -> list[str]:
  """Those that approximate, flush subnormals, sum floats in an order of their own, or may be fused.

  `ptxas` fuses only arithmetic that names no rounding.
  """
  used = set(re.findall(r"^\s*(?:\{\s*)?(?:@!?%\w+\s+)?([a-z]\w*(?:\.\w+)+)", ptx, re.M))
  forbidden = (
    r".*\.(approx|ftz|full)\b.*",
    r"(w?g?mma|mad|atom|red)\..*\.(b?f16|t?f32|f64)\b.*",
    r"(add|sub|mul)\.(b?f16|f32|f64)(x2)?",
  )
  return sorted(each for each in used if any(re.fullmatch(form, each) for form in forbidden))


def resources_of_xla(dump: Path, card: Card) -> list[dict[str, Any]]:
  """Of the kernels that XLA generated for a program."""
  ptxas: Any = build.find_nvcc().with_name("ptxas")
  commands = (
    [ptxas, "-v", f"-arch={card.target}", ptx, "-o", dump / "cubin"] for ptx in dump.glob("*.ptx")
  )
  runs = (subprocess.run(each, capture_output=True, text=True, check=True) for each in commands)
  if not (found := resources("".join(run.stderr for run in runs))):
    raise fnx.FnxError("XLA dumped no PTX, so its kernels' spills cannot be counted")
  return found
