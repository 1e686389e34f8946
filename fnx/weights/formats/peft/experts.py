"""The ways in which adapters store the factors of routed experts."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fnx.errors import FnxError

STACKS = "gate_up_proj", "down_proj"  # in the order in which PEFT wraps them

Shape = tuple[int, ...]


class Pair(NamedTuple):
  down: np.ndarray  # [..., rank, in]
  up: np.ndarray  # [..., out, rank]
  scale: float = 1.0

  def fits(self, shape: Shape) -> bool:
    *stack, outputs, inputs = shape
    rank = self.up.shape[-1]
    return (self.down.shape, self.up.shape) == ((*stack, rank, inputs), (*stack, outputs, rank))

  def transposed(self) -> "Pair":
    return Pair(self.up.swapaxes(-1, -2), self.down.swapaxes(-1, -2), self.scale)


def unflattened(a: np.ndarray, b: np.ndarray, count: int, is_grouped: bool) -> Pair | None:
  """PEFT lays all experts' factors side by side, with a column of each in turn in lora_B."""
  is_grouped = is_grouped or b.shape[1:-1] == (count,)  # as Unsloth marks that order
  if a.ndim != 2 or len(a) % count or b.size != len(b) * len(a):
    return None
  up = b.reshape(len(b), count, -1) if is_grouped else b.reshape(len(b), -1, count).swapaxes(1, 2)
  return Pair(a.reshape(count, -1, a.shape[1]), up.swapaxes(0, 1))


def stacked(name: str, pairs: Mapping[tuple[int, str], Pair], shape: Shape) -> Pair:
  """From a pair for each expert's projection, as Megatron saves. Zeros stand for any that lacks."""
  count, outputs, inputs = shape
  half = outputs // 2
  rows = {"gate_proj": slice(half), "up_proj": slice(half, outputs)}
  ranks = np.zeros(count, int)
  places = {}
  for (expert, part), pair in pairs.items():
    if expert >= count or not pair.fits((half if part in rows else outputs, inputs)):
      raise FnxError(f"the adapter's factors for expert {expert} of {name} do not fit this model")
    places[expert, part] = slice(ranks[expert], ranks[expert] + len(pair.down))
    ranks[expert] += len(pair.down)
  down = np.zeros((count, ranks.max(), inputs), np.float32)
  up = np.zeros((count, outputs, ranks.max()), np.float32)
  for (expert, part), pair in pairs.items():
    down[expert, places[expert, part]] = pair.down
    up[expert, rows.get(part, slice(None)), places[expert, part]] = pair.up * np.float32(pair.scale)
  return Pair(down, up)
