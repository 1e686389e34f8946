"""What the benchmarks load: --model as it is stored, or else one random model in several forms."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from experiments.support import published_gguf, report, runners
from experiments.support.downloads import DOWNLOADS, UD_TYPES
from fnx.ple import TableOptions
from fnx.weights import PRESETS, Checkpoint, convert, random_weights, save, write_gguf

FOLDER = flags.DEFINE_string("models", None, "A folder in which to keep the 20 GB of models.")
_QUANTISED: dict[str, tuple[str, dict[str, str]]] = {
  "q4_0.gguf": ("Q4_0", {}),
  "q8_0.gguf": ("Q8_0", {}),
  "ud.gguf": ("Q8_0", UD_TYPES),
}


def on_disk(checkpoint: Checkpoint) -> Path:
  """Its folder or first file, which any engine can open. A Hugging Face id is downloaded."""
  checkpoint.matrices()
  checkpoint.table(TableOptions(cache_bytes=0, hotness=False)).close()
  return checkpoint.found.path


@contextlib.contextmanager
def folder() -> Iterator[Path]:
  """It is named after the preset: `slice`, or `tiny` with --quick."""
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as scratch:
    path = Path(FOLDER.value or scratch, "tiny" if report.QUICK.value else "slice").expanduser()
    path.mkdir(parents=True, exist_ok=True)
    yield path


def written(folder: Path, name: str) -> Path:
  """Writes "bf16", "4bit", "bf16.gguf", a quantised GGUF file or a download, unless it is there."""
  if name in DOWNLOADS:
    return _download(folder, name)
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
      write_gguf(Checkpoint(written(folder, "bf16"), draft_head=False).load(), partial)
    else:
      runners.quantise_with_llama_cpp(written(folder, "bf16.gguf"), partial, *_QUANTISED[name])
    partial.rename(path)
  return path


def _download(folder: Path, name: str) -> Path:
  """Its blocks are random, since llama.cpp would take hours to quantise to the smallest types."""
  if not (folder / name).exists():
    print(f"Writing {name}.", file=sys.stderr)
    config = PRESETS[folder.name]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
      published_gguf.write(Path(scratch, name), config, DOWNLOADS[name], config.num_experts)
      Path(scratch, name).rename(folder / name)
  return min((folder / name / DOWNLOADS[name].quant).glob("*.gguf"))
