"""What the benchmarks load: --model as it is stored, or else one random model in several forms."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from experiments import report, runners
from fnx.ple import TableOptions
from fnx.weights import PRESETS, Checkpoint, convert, random_weights, save, write_gguf

FOLDER = flags.DEFINE_string("models", None, "A folder in which to keep the 15 GB of models.")
# The tensor types of Unsloth's UD-Q4_K_XL in most of its layers. The other matrices are Q8_0.
UD_TYPES = {
  "ffn_(gate|up)_exps": "Q4_K",
  "ffn_down_exps": "Q5_1",
  "per_layer_token_embd": "IQ4_NL",
  "ssm_(alpha|beta)|inject": "F32",
  "indexer": "BF16",
}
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
  """Writes "bf16", "4bit", "bf16.gguf" or a quantised GGUF file, unless it is there."""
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
      runners.quantise_with_llama_cpp(written(folder, "bf16.gguf"), partial, *_QUANTISED[name])
    partial.rename(path)
  return path
