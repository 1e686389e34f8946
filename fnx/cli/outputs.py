"""The file or folder that a command writes. It is checked before the work starts."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from absl import flags

from fnx.diagnostics import plots
from fnx.errors import FnxError
from fnx.storage import staging, tensor_files
from fnx.storage.paths import read_npy, user_path
from fnx.weights.formats.contents import Contents
from fnx.weights.formats.safetensors.folders import is_trace

_MODEL_FLAGS = ("model", "draft_head", "adapter", "overlay", "mmproj", "table", "hotness")
_INPUT_FLAGS = (
  *_MODEL_FLAGS,
  "idea",
  "idea_params",
  "tokens",
  "prompt_file",
  "data",
  "draft_vocab",
)
_WEIGHTS = (".safetensors", ".gguf")


def folder(values: flags.FlagValues) -> Path:
  if not values.out:
    raise FnxError("give --out=FOLDER")
  out = user_path(values.out)
  if not staging.is_unused(out):
    raise FnxError(f"{values.out} exists and is not an empty folder")
  return out


def file(values: flags.FlagValues, example: str) -> Path:
  if not values.out:
    raise FnxError(f"give --out={example}")
  return checked_file("--out", values.out, _inputs(values))


def npy_file(values: flags.FlagValues, example: str) -> Path:
  if (out := file(values, example)).suffix != ".npy":
    raise FnxError(f"--out must name a .npy file, not {values.out}")
  return out


def plot(values: flags.FlagValues, *paths: str) -> Path | None:
  """The file that --plot names, if any. `paths` are the command's arguments."""
  if not values.plot:
    return None
  named = plots.checked_path(values.plot, "--plot")
  inputs = [*_inputs(values), *(("an input", path) for path in paths)]
  checked_file("--plot", str(named), inputs)
  return named


def _inputs(values: flags.FlagValues) -> list[tuple[str, str | None]]:
  given = {name: values[name].value for name in _INPUT_FLAGS if name in values}
  images = values.image if "image" in values and values.image else []
  named = [*given.items(), *(("image", path) for path in images if not path.startswith("data:"))]
  return [(f"--{name}", value) for name, value in named if isinstance(value, str)]


def checked_file(flag: str, name: str, inputs: Iterable[tuple[str, str | None]]) -> Path:
  """`inputs` are the command's other paths, each with a name for it."""
  out = user_path(name).absolute()
  if not out.resolve().parent.is_dir() or (out.exists() and not out.is_file()):
    raise FnxError(f"{flag} must name a file in a folder that exists, not {name}")
  for label, path in inputs:
    if path and _are_same(out, user_path(path)):
      raise FnxError(f"{flag} would overwrite {label}")
  return out


def spare_the_model(out: Path, found: Contents, is_earlier_output: Callable[[Path], bool]) -> None:
  """Among a model's files, or named like weights, only the command's own output is replaced."""
  if not out.exists() or not out.stat().st_size:
    return
  with contextlib.suppress(FnxError):
    if is_earlier_output(out):
      return
  places = [found.path, *found.bases]
  folders = [place for place in places if place.is_dir()]
  # A file in the Hugging Face cache is a link to a blob, which may be named either way.
  own = [*places, *(each.path for each in found.opened)]
  own += [entry for each in folders for entry in each.iterdir()]
  is_inside = any(out.resolve().is_relative_to(each.resolve()) for each in folders)
  if is_inside or out.suffix in _WEIGHTS or any(_are_same(out, path) for path in own):
    raise FnxError(f"--out would overwrite {out}, which is part of a model; name another file")


def spare_the_corpus(out: Path, documents: Iterable[Path], flag: str = "--out") -> None:
  if any(_are_same(out, path) for path in documents):
    raise FnxError(f"{flag} would overwrite a file of --data")


def is_logits(path: Path) -> bool:
  return _holds_array(path, 2, np.float32)


def is_a_ranking(path: Path) -> bool:
  return _holds_array(path, 1, np.int64)


def is_a_trace(path: Path) -> bool:
  return is_trace(tensor_files.open_file(path))


def write_npy(out: Path, array: np.ndarray) -> None:
  with staging.replacing_file(out, array.nbytes) as opened:
    np.save(opened, array)


def _holds_array(path: Path, axes: int, dtype: type) -> bool:
  try:
    array = read_npy(path)
  except FnxError:
    return False
  return (array.ndim, array.dtype) == (axes, dtype)


def _are_same(one: Path, other: Path) -> bool:
  return one.exists() and other.exists() and one.samefile(other)
