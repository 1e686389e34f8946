"""What a layout's reader finds in a checkpoint's headers."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from fnx.config import Config
from fnx.ple.formats.stored import StoredRows
from fnx.storage.files import OpenFile
from fnx.storage.lazy import Tensor
from fnx.vision_config import VisionTokens
from fnx.weights.formats.matrices import Matrix, Tensors
from fnx.weights.formats.unapplied import Unapplied


@dataclasses.dataclass(frozen=True)
class Head:
  tensors: Tensors  # under published names, which begin with "mtp."
  opened: list[OpenFile]  # its own files
  usual_norms: str | None  # how its layout stores them, if all its producers agree


@dataclasses.dataclass(frozen=True)
class HeadPlace:
  """A draft head is opened after the trunk, so that a fault in it need not stop the trunk."""

  name: str
  open: Callable[[], Head]
  is_named: bool = False  # by the user, who then wants no run without it


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contents:
  path: Path  # a folder or a GGUF file. For the Hub, it is the place in the cache.
  layout: str
  config: Config
  files: Mapping[str, bytes]  # the small ones: config, tokenizer, chat template
  tensors: Tensors  # the trunk's, but for the table's, under published names
  rows: list[StoredRows]
  opened: list[OpenFile]  # the files of those
  head: HeadPlace | None = None
  hash_buffers: dict[str, Tensor] = dataclasses.field(default_factory=dict)
  vision: dict[str, Tensor] = dataclasses.field(default_factory=dict)
  # Tensors as earlier releases read them, where that differs.
  earlier: Mapping[str, Matrix] = dataclasses.field(default_factory=dict)
  vision_tokens: VisionTokens | None = None  # of a GGUF file, which has no config.json for them
  tuned: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # these replace parameters
  norms: str | None = None  # this and the next are known only where fnx wrote the checkpoint
  draft_norms: str | None = None
  stores_float32: bool = False
  unapplied: Unapplied = dataclasses.field(default_factory=dict)
  bases: tuple[Path, ...] = ()  # the paths of the checkpoints that a tuned one lies on top of
