"""Adam over the rows of a table that training has touched. The others have no state at all."""

import numpy as np

from fnx.ple import Table
from fnx.ple.formats.stored import Overlay

_DECAYS = (0.9, 0.98)
_EPSILON = 1e-8


class TouchedRows:
  """One PLE layer's tuned rows, in the order of their first use."""

  def __init__(self, table: Table, layer: int) -> None:
    self._table = table
    self._layer = layer
    self._places: dict[int, int] = {}
    # By row: its value and Adam's two moments, and the steps that it has taken.
    self._state = np.zeros((0, 3, table.stored[layer].codec.width), np.float32)
    self._steps = np.zeros(0, np.int32)

  def values(self, ids: np.ndarray) -> np.ndarray:
    """The current rows ids [N]. Reading one does not make it a touched one."""
    values = np.array(self._table.values(ids, layer=self._layer))
    places = np.array([self._places.get(id_, -1) for id_ in ids.tolist()])
    values[places >= 0] = self._state[places[places >= 0], 0]
    return values

  def update(self, ids: np.ndarray, values: np.ndarray, gradients: np.ndarray, rate: float) -> None:
    """One step for each of the distinct `ids`, whose current rows are `values`."""
    places = [self._places.setdefault(id_, len(self._places)) for id_ in ids.tolist()]
    if (lacking := len(self._places) - len(self._steps)) > 0:
      room = (0, lacking + len(self._steps))  # doubling, so that copies are rare
      self._state = np.pad(self._state, [room, (0, 0), (0, 0)])
      self._steps = np.pad(self._steps, room)
    self._steps[places] += 1
    steps = self._steps[places][:, None]
    corrected = []
    for slot, (decay, term) in enumerate(zip(_DECAYS, (gradients, gradients**2), strict=True), 1):
      self._state[places, slot] = decay * self._state[places, slot] + (1 - decay) * term
      corrected.append(self._state[places, slot] / (1 - decay**steps))
    self._state[places, 0] = values - rate * corrected[0] / (np.sqrt(corrected[1]) + _EPSILON)

  def saved(self) -> dict[str, np.ndarray]:
    ids = np.array(list(self._places), np.int64)
    return {"ids": ids, "state": self._state[: len(ids)], "steps": self._steps[: len(ids)]}

  def restore(self, saved: dict[str, np.ndarray]) -> None:
    self._places = {id_: place for place, id_ in enumerate(saved["ids"].tolist())}
    self._state = np.array(saved["state"])
    self._steps = np.array(saved["steps"])

  def overlay(self) -> Overlay:
    ids = self.saved()["ids"]
    order = ids.argsort()
    return Overlay(ids[order], self._state[order, 0])
