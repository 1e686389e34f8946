"""The flags that name a model, a prompt and an output file, which several commands share."""

from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import fnx
from fnx.engine.engine import CHUNK
from fnx.errors import FnxError, one_line
from fnx.ple.options import PREFETCH_MODES, TableOptions


def define_source_flag(values: flags.FlagValues) -> None:
  flags.DEFINE_string("model", None, "A folder or a Hugging Face id; else the bundled one.", values)


def define_model_flags(values: flags.FlagValues) -> None:
  define_source_flag(values)
  dtypes = ["float32", "bfloat16"]
  flags.DEFINE_enum("dtype", None, dtypes, "Of weights and caches; else the checkpoint's.", values)


def define_flags(values: flags.FlagValues) -> None:
  define_model_flags(values)
  flags.DEFINE_string("prompt", None, "The text.", values)
  flags.DEFINE_string("tokens", None, "A .npy file of token ids, in place of --prompt.", values)
  flags.DEFINE_bool("chat", False, "Wrap --prompt in the checkpoint's chat template.", values)
  flags.DEFINE_integer("chunk", CHUNK, "Most tokens per prefill step.", 1, flag_values=values)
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


def output_file(values: flags.FlagValues, example: str) -> Path:
  """Checked before the work starts."""
  if not values.out:
    raise FnxError(f"give --out={example}")
  out = Path(values.out).expanduser().resolve()
  if not out.parent.is_dir() or (out.exists() and not out.is_file()):
    raise FnxError(f"--out must name a file in a folder that exists, not {values.out}")
  if values.tokens and Path(values.tokens).resolve() == out:
    raise FnxError("--out would overwrite --tokens")
  return out


def open_model_and_prompt(
  values: flags.FlagValues, **options: Any
) -> tuple[fnx.Engine, np.ndarray]:
  if (values.prompt is None) == (values.tokens is None):
    raise FnxError("give either --prompt=TEXT or --tokens=IN.npy")
  if values.prompt == "":
    raise FnxError("the prompt is empty")
  prompt = values.prompt or read_tokens(values.tokens)
  engine = fnx.load(
    values.model,
    dtype=values.dtype,
    table_file=values.table,
    table_options=_table_options(values),
    **options,
  )
  return engine, engine.encode(prompt, chat=values.chat)


def read_tokens(path: str) -> np.ndarray:
  try:
    with open(path, "rb") as file:
      return np.lib.format.read_array(file)
  except ValueError as error:
    raise FnxError(f"{path} is not a .npy file of token ids: {one_line(error)}") from error
