"""The flags that name a model and a prompt, which several commands share."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import flags

import fnx
from fnx.engine import plan
from fnx.engine.chunks import SCORE_CHUNK
from fnx.engine.validation import Validator
from fnx.errors import FnxError, check_integer, check_number
from fnx.ops import BACKENDS
from fnx.ple.options import PREFETCH_MODES, TableOptions
from fnx.storage.files import cache_folder
from fnx.storage.paths import read_npy
from fnx.weights import Checkpoint, residence
from fnx.weights.norms import DRAFT_CHOICES, TRUNK_CHOICES


def define_source_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "model", None, "A folder, .gguf file or REPO[:QUANT][@REVISION]; else the bundled one.", values
  )


def define_model_flags(values: flags.FlagValues) -> None:
  define_source_flag(values)
  dtypes = ["float32", "bfloat16"]
  flags.DEFINE_enum("dtype", None, dtypes, "Of weights and caches; else the checkpoint's.", values)
  flags.DEFINE_string("draft_head", None, "A head kept apart; else one found beside it.", values)
  flags.DEFINE_enum("norms", None, TRUNK_CHOICES, "If the trunk's leave it in doubt.", values)
  flags.DEFINE_enum("draft_norms", None, DRAFT_CHOICES, "The same for the head's.", values)
  flags.DEFINE_float("yarn", None, "Stretch the context by this factor.", 1, None, values)


def define_weights_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_enum(
    "weights", "auto", residence.CHOICES, "Load the experts, or read them in place.", values
  )


def define_device_flags(values: flags.FlagValues) -> None:
  define_weights_flag(values)
  flags.DEFINE_integer("mesh", None, "Spread the weights over this many devices.", 1, None, values)
  flags.DEFINE_float(
    "device_gib", None, "Each device's memory; else as found.", 0.001, 2**20, values
  )


def define_backend_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_enum("backend", "auto", BACKENDS, "The code that runs the exact ops.", values)


def _define_process_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, for a mesh of several.", values)
  flags.DEFINE_integer("processes", None, "How many there are.", 1, None, values)
  flags.DEFINE_integer("process_id", None, "This one's number, from 0.", 0, None, values)


def define_flags(values: flags.FlagValues, chunk: int = SCORE_CHUNK) -> None:
  define_model_flags(values)
  define_device_flags(values)
  define_backend_flag(values)
  flags.DEFINE_bool("compile_cache", True, "Keep compiled programs in ~/.cache/fnx.", values)
  _define_process_flags(values)
  flags.DEFINE_string("prompt", None, "The text.", values)
  flags.DEFINE_string("tokens", None, "A .npy file of token ids, in place of --prompt.", values)
  flags.DEFINE_bool("chat", False, "Wrap --prompt in the checkpoint's chat template.", values)
  flags.DEFINE_integer("chunk", chunk, "Most tokens per prefill step.", 1, flag_values=values)
  _define_table_flags(values)


def _define_table_flags(values: flags.FlagValues) -> None:
  default = TableOptions()
  flags.DEFINE_string("table", None, "A packed copy of the n-gram table, to read instead.", values)
  cache = default.cache_bytes // 2**20
  flags.DEFINE_integer("row_cache_mib", cache, "The row cache's size; 0 is off.", 0, None, values)
  flags.DEFINE_string("hotness", None, "Seeds that cache; else the checkpoint's; or empty.", values)
  flags.DEFINE_bool("prewarm", default.prewarm, "Page the whole table in at load.", values)
  flags.DEFINE_integer("table_workers", default.workers, "Threads for cold rows.", 0, None, values)
  flags.DEFINE_bool("read_ahead", default.read_ahead, "Queue a gather's reads at once.", values)
  flags.DEFINE_enum("prefetch", default.prefetch, PREFETCH_MODES, "Of a prompt's rows.", values)


def _table_options(values: flags.FlagValues) -> TableOptions:
  return TableOptions(
    cache_bytes=values.row_cache_mib * 2**20,
    hotness=values.hotness or values.hotness is None,
    prewarm=values.prewarm,
    workers=values.table_workers,
    read_ahead=values.read_ahead,
    prefetch=values.prefetch,
  )


def checkpoint_options(values: flags.FlagValues) -> dict[str, Any]:
  names = ("dtype", "draft_head", "norms", "draft_norms", "mtp_hidden_norm", "yarn")
  options = {name: values[name].value for name in names if name in values}
  return options | ({"table_file": values.table} if "table" in values else {})


def open_checkpoint(values: flags.FlagValues, needs_head: bool = True) -> Checkpoint:
  options: dict[str, Any] = checkpoint_options(values) | (
    {} if needs_head else {"draft_head": False}
  )
  return Checkpoint(values.model, **options)


def device_bytes(values: flags.FlagValues) -> int | None:
  if values.device_gib is None:
    return None
  check_number("--device_gib", values.device_gib, 0)  # a flag's bounds let NaN through
  return int(values.device_gib * 2**30)


def open_model_and_prompt(
  values: flags.FlagValues,
  needs_head: bool = True,
  score: bool = False,
  check: Callable[[Checkpoint], None] = lambda _: None,
  **options: Any,
) -> tuple[fnx.Engine, np.ndarray]:
  """A bad prompt, a failed `check` or a run that cannot fit is refused before loading."""
  if (values.prompt is None) == (values.tokens is None):
    raise FnxError("give either --prompt=TEXT or --tokens=IN.npy")
  if values.prompt == "":
    raise FnxError("the prompt is empty")
  prompt = values.prompt or read_npy(values.tokens)
  _join_processes(values)
  _keep_compiled_programs(values)
  checkpoint = open_checkpoint(values, needs_head)
  check(checkpoint)
  tokens = Validator(checkpoint).encode(prompt, chat=values.chat)
  mesh = values.mesh or (jax.device_count() if values.coordinator else 1)
  shared: dict[str, Any] = {
    "mesh": mesh,
    "device_bytes": device_bytes(values),
    "table_options": _table_options(values),
  }
  decoding: dict[str, Any] = {
    name: values[name].value for name in ("depth", "rollback") if name in values
  }
  fed = len(tokens) + (values.max_tokens - 1 if decoding else 0)
  context = min(fed, checkpoint.config.context_limit)
  planned = plan(
    checkpoint,
    context,
    chunk=values.chunk,
    weights=values.weights,
    score=score,
    **(decoding or {"depth": 0}),
    **shared,
  )
  planned.check()
  weights = "mapped" if planned.mapped else "resident"
  return fnx.load(checkpoint, backend=values.backend, weights=weights, **shared, **options), tokens


def _keep_compiled_programs(values: flags.FlagValues) -> None:
  """Only the command line does this: a library should leave JAX's settings to its caller."""
  folder = cache_folder() / "programs"
  if values.compile_cache and not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
    with contextlib.suppress(OSError):  # a home that cannot be written to only costs time
      folder.mkdir(parents=True, exist_ok=True)
      jax.config.update("jax_compilation_cache_dir", str(folder))
      jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _join_processes(values: flags.FlagValues) -> None:
  given = [values[name].value is not None for name in ("coordinator", "processes", "process_id")]
  if any(given) and not all(given):
    raise FnxError("--coordinator, --processes and --process_id go together")
  if all(given):
    check_integer("--process_id", values.process_id, 0, values.processes - 1)
    jax.distributed.initialize(values.coordinator, values.processes, values.process_id)
