"""The flags that name a model and a prompt, which several commands share."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from absl import flags

import fnx
from fnx.cli import ideas
from fnx.engine import Plan, Validator, plan
from fnx.errors import FnxError, check_integer, check_number
from fnx.images.prompts import Encoded
from fnx.memory.size_classes import CHUNK, SCORE_CHUNK, STREAMED_CHUNK
from fnx.ops import BACKENDS
from fnx.ple.options import PREFETCH_MODES, TableOptions
from fnx.storage.paths import read_text, read_tokens
from fnx.weights import Checkpoint, residence
from fnx.weights.formats.norms import DRAFT_CHOICES, TRUNK_CHOICES

PROMPT_FLAGS = ("prompt", "prompt_file", "tokens")
_OF_A_CHECKPOINT = (
  *("dtype", "norms", "draft_norms", "mtp_hidden_norm", "yarn"),
  *("draft_head", "adapter", "overlay", "mmproj", "ignore"),
)
_CONTEXT = 32_768


def define_source_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "model", None, "A folder, .gguf file or REPO[:QUANT][@REVISION]; else the bundled one.", values
  )


def define_model_flags(values: flags.FlagValues) -> None:
  define_source_flag(values)
  dtypes = ["float32", "bfloat16"]
  flags.DEFINE_enum("dtype", None, dtypes, "Of weights and caches; else the checkpoint's.", values)
  flags.DEFINE_string("draft_head", None, "A head kept apart; else one found beside it.", values)
  flags.DEFINE_string("adapter", None, "A LoRA adapter in PEFT's format, to apply.", values)
  flags.DEFINE_string("overlay", None, "A file of rows to lay over the n-gram table's.", values)
  flags.DEFINE_string(
    "mmproj", None, "A vision tower's GGUF file; else one found beside it.", values
  )
  flags.DEFINE_list("ignore", [], "Settings that fnx lacks, or adapter, to run without.", values)
  flags.DEFINE_enum("norms", None, TRUNK_CHOICES, "If the trunk's leave it in doubt.", values)
  flags.DEFINE_enum("draft_norms", None, DRAFT_CHOICES, "The same for the head's.", values)
  ideas.define_set_flag(values)
  flags.DEFINE_float("yarn", None, "Stretch the context by this factor.", 1, None, values)


def define_weights_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_enum(
    "weights", "auto", residence.CHOICES, "Load the experts, or leave them with the host.", values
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


def define_chunk_flag(values: flags.FlagValues, default: int | None = None) -> None:
  otherwise = "" if default else f"; else {CHUNK}, or {STREAMED_CHUNK} if a card maps the experts"
  flags.DEFINE_integer(
    "chunk", default, f"Most tokens per prefill step{otherwise}.", 1, None, values
  )


def define_engine_flags(values: flags.FlagValues) -> None:
  define_model_flags(values)
  define_device_flags(values)
  define_backend_flag(values)
  ideas.define_idea_flag(values)
  flags.DEFINE_bool("compile_cache", True, "Keep compiled programs in ~/.cache/fnx.", values)
  _define_table_flags(values)


def define_context_flag(values: flags.FlagValues) -> None:
  meaning = f"Most tokens in a prompt and its reply; else {_CONTEXT} or the model's limit."
  flags.DEFINE_integer("context", None, meaning, 1, None, values)


def define_flags(values: flags.FlagValues, chunk: int | None = SCORE_CHUNK) -> None:
  define_engine_flags(values)
  define_chunk_flag(values, chunk)
  _define_process_flags(values)
  flags.DEFINE_string("prompt", None, "The text.", values)
  flags.DEFINE_string("prompt_file", None, "A UTF-8 file of it; - is standard input.", values)
  flags.DEFINE_string("tokens", None, "A .npy or JSON file of ids, in place of text.", values)
  flags.DEFINE_bool("chat", False, "Wrap the text in the checkpoint's chat template.", values)
  flags.DEFINE_multi_string("image", None, "A picture for the next image pad; repeatable.", values)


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
  flags.DEFINE_bool("native_gather", default.native, "Gather in C++; else if it is built.", values)


def _table_options(values: flags.FlagValues) -> TableOptions:
  return TableOptions(
    cache_bytes=values.row_cache_mib * 2**20,
    hotness=values.hotness or values.hotness is None,
    prewarm=values.prewarm,
    workers=values.table_workers,
    read_ahead=values.read_ahead,
    prefetch=values.prefetch,
    native=values.native_gather,
  )


def checkpoint_options(values: flags.FlagValues) -> dict[str, Any]:
  options = {name: values[name].value for name in _OF_A_CHECKPOINT if name in values}
  options["overrides"] = ideas.overrides(values.set)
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


def context(values: flags.FlagValues, checkpoint: Checkpoint) -> int:
  return values.context or min(_CONTEXT, checkpoint.config.context_limit)


def read_prompt(values: flags.FlagValues) -> str | np.ndarray:
  """With no flag for it, it is read from standard input if that is a pipe or a file."""
  given = sum(values[name].value is not None for name in PROMPT_FLAGS)
  if given > 1 or not (given or _is_input_redirected()):
    raise FnxError("give one of --prompt=TEXT, --prompt_file=FILE and --tokens=FILE")
  if values.tokens is not None:
    return read_tokens(values.tokens)
  text = read_text(values.prompt_file or "-") if values.prompt is None else values.prompt
  if not text:
    raise FnxError("the prompt is empty")
  return text


def _is_input_redirected() -> bool:
  with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed, or no file
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
  return False


def open_for_a_run(values: flags.FlagValues, needs_head: bool = True) -> Checkpoint:
  if "coordinator" in values:
    _join_processes(values)
  if not values.compile_cache:
    jax.config.update("jax_enable_compilation_cache", False)
  return open_checkpoint(values, needs_head)


def planned(
  values: flags.FlagValues,
  checkpoint: Checkpoint,
  context: int,
  batch: int = 1,
  score: bool = False,
  sharers: int = 1,
  parts: fnx.Parts | None = None,
  prompts: Sequence[Encoded] = (),
) -> Plan:
  """`sharers` is the number of engines that divide the memory between them."""
  drafts: dict[str, Any] = {x: values[x].value for x in ("depth", "rollback") if x in values}
  return plan(
    checkpoint,
    context,
    batch,
    chunk=values.chunk if "chunk" in values else SCORE_CHUNK,
    weights=values.weights,
    backend=values.backend,
    score=score,
    mesh=_devices(values),
    device_bytes=(device_bytes(values) or residence.device_size()) // sharers,
    table_options=_table_options(values),
    parts=parts,
    image_tokens=max((x.image.tokens for prompt in prompts for x in prompt.images), default=0),
    **(drafts or {"depth": 0}),
  )


def _devices(values: flags.FlagValues) -> int:
  return values.mesh or (jax.device_count() if jax.process_count() > 1 else 1)


def load_engine(
  values: flags.FlagValues,
  checkpoint: Checkpoint,
  context: int,
  batch: int = 1,
  score: bool = False,
  sharers: int = 1,
  prompts: Sequence[Encoded] = (),
  **options: Any,
) -> fnx.Engine:
  """A run that cannot fit is refused before the weights are loaded."""
  parts = ideas.given(values)
  needs = planned(values, checkpoint, context, batch, score, sharers, parts, prompts)
  needs.check()
  return fnx.load(
    checkpoint,
    backend=values.backend,
    weights="mapped" if needs.mapped else "resident",
    expert_cache_bytes=needs.expert_cache,
    mesh=_devices(values),
    device_bytes=device_bytes(values),
    table_options=_table_options(values),
    parts=parts,
    **options,
  )


def open_model_and_prompt(
  values: flags.FlagValues,
  check: Callable[[Checkpoint], None],
  needs_head: bool = True,
  score: bool = False,
) -> tuple[fnx.Engine, Encoded]:
  """A bad prompt or a failed `check` is refused before the weights are loaded."""
  prompt = read_prompt(values)
  checkpoint = open_for_a_run(values, needs_head)
  check(checkpoint)
  encoded = Validator(checkpoint).encode(prompt, chat=values.chat, images=values.image)
  return load_engine(values, checkpoint, len(encoded), score=score, prompts=[encoded]), encoded


def _join_processes(values: flags.FlagValues) -> None:
  given = [values[name].value is not None for name in ("coordinator", "processes", "process_id")]
  if any(given) and not all(given):
    raise FnxError("--coordinator, --processes and --process_id go together")
  if all(given):
    check_integer("--process_id", values.process_id, 0, values.processes - 1)
    jax.distributed.initialize(values.coordinator, values.processes, values.process_id)
