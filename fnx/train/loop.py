"""The one training loop: batches, progress, checkpoints and resuming."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from fnx.errors import FnxError
from fnx.train import run_folder


class Trainee(Protocol):
  """A thing that can be trained, with its optimiser's state. `begin` or `restore` comes first."""

  stride: int  # the most steps that `advance` takes at once

  def begin(self) -> None: ...

  def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
    """From the arrays of `saved`, by their dotted names. If one is lacking, nothing changes."""

  def saved(self) -> Any: ...

  def advance(self, step: int, batches: np.ndarray) -> dict[str, float]:
    """Takes a step for each of batches [N, B, T + 1], and returns the last one's losses."""


def numbered(tree: Any) -> dict[str, Any]:
  """Its leaves, for `Trainee.saved`. An optimiser's state has no names that last."""
  return {f"a{i}": leaf for i, leaf in enumerate(jax.tree.leaves(tree))}


def from_numbered(like: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
  leaves = [jnp.asarray(arrays[prefix + name]) for name in numbered(like)]
  return jax.tree.unflatten(jax.tree.structure(like), leaves)


def optimise(
  trainee: Trainee, steps: int, batch_at: Callable[[int], np.ndarray], folder: Path, save_every: int
) -> None:
  step = run_folder.resume(folder, trainee.restore)
  if not step:
    trainee.begin()
  with tqdm(desc="training", initial=step, total=steps, unit="step") as bar:
    while step < steps:
      stop = min(step + trainee.stride, (step // save_every + 1) * save_every, steps)
      batches = np.stack(list(map(batch_at, range(step, stop))))
      terms = trainee.advance(step, batches)
      if not all(map(math.isfinite, terms.values())):
        raise FnxError(f"the loss is not finite at step {stop}; lower --learning_rate")
      step = stop
      bar.set_postfix(terms, refresh=False)
      bar.update(len(batches))
      if step % save_every == 0 or step == steps:
        run_folder.save_checkpoint(folder, step, trainee.saved())
