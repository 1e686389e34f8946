"""What a layout's reader finds in a checkpoint's headers."""

import dataclasses
from pathlib import Path

from fnx.config import Config
from fnx.ple.stored import StoredRows
from fnx.storage.lazy import Tensor
from fnx.weights.matrices import Tensors


@dataclasses.dataclass(frozen=True, kw_only=True)
class Found:
  path: Path  # a folder, or a GGUF file
  layout: str
  config: Config
  files: dict[str, bytes]  # the small ones: config, tokenizer, chat template
  tensors: Tensors  # the text model's, but for the table's, under published names
  rows: list[StoredRows]
  hash_buffers: dict[str, Tensor] = dataclasses.field(default_factory=dict)
  vision: dict[str, Tensor] = dataclasses.field(default_factory=dict)
  tuned: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # these replace parameters
  has_published_names: bool = False
  norms: str | None = None  # this and the next are known only where fnx wrote the checkpoint
  draft_norms: str | None = None
  stores_float32: bool = False
