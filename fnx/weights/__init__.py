"""Checkpoints on disk, into one parameter tree and back."""

# ruff: noqa: F401 (what is not in `__all__` is for fnx's other packages)
from fnx.vision_config import VisionConfig
from fnx.weights.adapter import Adapter
from fnx.weights.checkpoint import Checkpoint, read, read_table
from fnx.weights.conversion import convert
from fnx.weights.save import save, write_gguf
from fnx.weights.synthetic import PRESETS, random_weights
from fnx.weights.tower import StoredTower
from fnx.weights.tree import Weights

__all__ = [
  "PRESETS",
  "Adapter",
  "Checkpoint",
  "StoredTower",
  "Weights",
  "convert",
  "random_weights",
  "read",
  "read_table",
  "save",
  "write_gguf",
]
