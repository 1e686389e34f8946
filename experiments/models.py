"""One random model in the forms that the benchmarks load: `slice`, or `tiny` with --quick."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from experiments import report, runners
from fnx.weights import PRESETS, Checkpoint, convert, random_weights, save, write_gguf

_MODELS = flags.DEFINE_string("models", None, "A folder in which to keep the 11 GB of models.")


@contextlib.contextmanager
def folder() -> Iterator[Path]:
  """It is named after the preset."""
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as scratch:
    path = Path(_MODELS.value or scratch, "tiny" if report.QUICK.value else "slice").expanduser()
    path.mkdir(parents=True, exist_ok=True)
    yield path


def written(folder: Path, name: str) -> Path:
  """Writes "bf16", "4bit", "bf16.gguf" or "q4_0.gguf", unless it is there already."""
  if (path := folder / name).exists():
    return path
  print(f"Writing {name}.", file=sys.stderr)
  if name == "bf16":
    save(random_weights(PRESETS[folder.name]), path)
  elif name == "4bit":
    convert(Checkpoint(written(folder, "bf16")), path, bits=4)
  else:
    (partial := folder / "partial").unlink(missing_ok=True)
    if name == "bf16.gguf":
      write_gguf(Checkpoint(written(folder, "bf16")).load(), partial)
    else:
      runners.quantise_with_llama_cpp(written(folder, "bf16.gguf"), partial)
    partial.rename(path)
  return path
