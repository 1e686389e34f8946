"""Prompts that the bundled model never saw in training."""

import numpy as np

import fnx
from fnx.train import held_out_documents, standard_library


def held_out_prompts(engine: fnx.Engine, count: int, length: int = 64) -> list[np.ndarray]:
  """Spans spread evenly through the part of the standard library that training holds out."""
  tokens = np.concatenate([engine.encode(text) for text in held_out_documents(*standard_library())])
  starts = np.linspace(0, len(tokens) - length, count, dtype=int)
  return [tokens[start : start + length] for start in starts]
