"""Comparing arms on a noisy machine: A B B A, and a rule for when a difference counts."""

import concurrent.futures
import dataclasses
import multiprocessing
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

_LEAST_CHANGE = 0.05
REQUEST_FLOOR_S = 0.003  # a whole request must also move by this much

# Takes the number of the pass, from which it derives its input. Returns named measurements.
Arm = Callable[[int], Mapping[str, float]]


@dataclasses.dataclass(frozen=True)
class Trial:
  """One arm's measurements. Even passes ran the arms forwards, and odd ones backwards."""

  passes: list[Mapping[str, float]]

  def values(self, key: str) -> list[float]:
    return [measured[key] for measured in self.passes]

  def median(self, key: str) -> float:
    return statistics.median(self.values(key))

  def against(self, base: "Trial", key: str = "seconds", floor: float = 0.0) -> str:
    """The verdict is "faster" or "slower" only if the A B and the B A pair agree on it."""
    verdicts = set()
    for order in (0, 1):
      own, other = (statistics.median(trial.values(key)[order::2]) for trial in (self, base))
      counts = abs(own - other) > max(_LEAST_CHANGE * other, floor)
      verdicts.add(("faster" if own < other else "slower") if counts else "same")
    return verdicts.pop() if len(verdicts) == 1 else "same"


def alternate(arms: Mapping[str, Arm], repeats: int, label: str) -> dict[str, Trial]:
  """Runs A B C C B A, `repeats` times. Any two arms then ran as A B B A."""
  trials = {name: Trial([]) for name in arms}
  with tqdm(desc=label, total=2 * repeats * len(arms), leave=False) as bar:
    for number in range(2 * repeats):
      for name in list(arms)[:: -1 if number % 2 else 1]:
        trials[name].passes.append(arms[name](number))
        bar.update()
  return trials


def ratios(ours: Trial, theirs: Trial, *keys: str) -> dict[str, Any]:
  """Each speed is the median over passes, within which the arms ran one after another."""
  row: dict[str, Any] = {}
  for key in keys:
    times = zip(theirs.values(key), ours.values(key), strict=True)
    row[f"{key}_speed"] = statistics.median(a / b for a, b in times)
    row[f"{key}_verdict"] = ours.against(theirs, key)
  return row


def alone(fn: Callable[..., Any], *args: Any) -> Any:
  """Runs it in a process of its own, whose memory is then free again."""
  with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    return pool.submit(fn, *args).result()
