"""Finding where two traces part, and whether that is anyone's fault."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from fnx.diagnostics.traces import layer_of, place
from fnx.errors import FnxError, check_number
from fnx.validation.arguments import checked

Activations = Mapping[str, np.ndarray]

# Each kind of choice, and the name of the scores that decide it.
_CHOICES = {".gate.experts": ".gate", ".indexer.blocks": ".indexer.scores"}


@dataclasses.dataclass(frozen=True)
class Divergence:
  name: str
  position: int
  near_tie: bool
  detail: str


@dataclasses.dataclass(frozen=True)
class Comparison:
  first: Divergence | None
  # By layer, in order: the largest error among its activations at each position.
  errors: dict[str, np.ndarray]
  compared: list[str]
  ignored: list[str]  # names in one trace only, or outside the format


@checked
def compare_traces(a: Activations, b: Activations, *, tolerance: float = 1e-4) -> Comparison:
  """The earliest position that differs, and there the first name in the order of computation.

  A position's error is its largest difference, divided by its largest magnitude if that is over 1.
  """
  check_number("tolerance", tolerance, 0)
  if not np.array_equal(np.ravel(a["tokens"]), np.ravel(b["tokens"])):
    raise FnxError("the traces are of different tokens")
  names = sorted((name for name in a if name in b and place(name)), key=lambda n: place(n) or ())
  if not names:
    raise FnxError("the traces share no activation; see docs/porting.md for the names")

  length = np.size(a["tokens"])
  first = None
  by_layer: dict[str, np.ndarray] = {}
  for name in names:
    ours = _rows(a, name)
    theirs = _rows(b, name)
    if ours.shape != theirs.shape:
      raise FnxError(f"{name} has shape {list(a[name].shape)} and {list(b[name].shape)}")
    if name.endswith((*_CHOICES, ".row_ids")):
      differs = (ours != theirs).any(1)
    else:
      errors = _errors(ours, theirs)
      differs = errors > tolerance
      worst = by_layer.setdefault(layer_of(name), np.zeros(length))[: len(errors)]
      np.maximum(worst, errors, out=worst)
    # The head's row i depends on the trunk at i only, and its names come last.
    if differs.any() and (first is None or differs.argmax() < first.position):
      first = _explain(a, b, name, int(differs.argmax()), tolerance)
  if first and not first.name.endswith((*_CHOICES, ".row_ids")):
    first = _unrecorded_tie(a, b, names, first, tolerance) or first
  return Comparison(first, by_layer, names, sorted({*a, *b} - {*names, "tokens"}))


def _rows(trace: Activations, name: str) -> np.ndarray:
  """[positions, values], whatever axes the writer kept. Choices are sets, so they are sorted."""
  count = np.size(trace["tokens"]) - name.startswith("mtp.")
  array = trace[name]
  if not count:
    return np.zeros((0, 1))
  if array.size % count or not array.size:
    raise FnxError(
      f"{name} has shape {list(array.shape)}, which is not one row for each of {count}"
    )
  rows = array.reshape(count, -1).astype(np.float64)
  return np.sort(rows) if name.endswith(tuple(_CHOICES)) else rows


def _errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
  with np.errstate(invalid="ignore"):
    scale = np.maximum(np.maximum(np.abs(ours), np.abs(theirs)).max(1), 1)
    return np.nan_to_num(np.abs(ours - theirs).max(1) / scale, nan=np.inf, posinf=np.inf)


def _explain(
  a: Activations, b: Activations, name: str, position: int, tolerance: float
) -> Divergence:
  ours, theirs = (_rows(trace, name)[position] for trace in (a, b))
  if name.endswith(".row_ids"):
    head = int((ours != theirs).argmax())
    detail = f"head {head} reads row {ours[head]:.0f} in A and {theirs[head]:.0f} in B"
    return Divergence(name, position, False, detail)
  suffix = next((suffix for suffix in _CHOICES if name.endswith(suffix)), None)
  if not suffix:
    return Divergence(
      name, position, False, f"the error is {_errors(ours[None], theirs[None])[0]:.2e}"
    )

  only_a, only_b = (np.setdiff1d(*pair).astype(int) for pair in ((ours, theirs), (theirs, ours)))
  detail = f"A chose {only_a.tolist()} where B chose {only_b.tolist()}"
  scores_name = name.removesuffix(suffix) + _CHOICES[suffix]
  swapped = [*only_a, *only_b]
  scored = next((trace for trace in (a, b) if scores_name in trace), None)
  if scored is None:
    return Divergence(name, position, False, f"{detail}; neither trace has {scores_name}")
  scores = _rows(scored, scores_name)[position]
  if not 0 < len(only_a) == len(only_b) or min(swapped) < 0 or max(swapped) >= len(scores):
    return Divergence(name, position, False, detail)
  gap = np.ptp(scores[swapped]) / max(np.abs(scores).max(), 1)
  return Divergence(
    name, position, bool(gap <= 2 * tolerance), f"{detail}, {gap:.1e} apart in score"
  )


def _unrecorded_tie(
  a: Activations, b: Activations, compared: list[str], found: Divergence, tolerance: float
) -> Divergence | None:
  """A near-tie, known to one trace only, between the last name that agreed and `found`."""
  index = compared.index(found.name)
  after = place(compared[index - 1]) if index else ()
  before = place(found.name)
  for trace, suffix in itertools.product((a, b), _CHOICES):
    for name in trace:
      scores_name = name.removesuffix(suffix) + _CHOICES[suffix]
      between = (after or ()) < (place(name) or ()) < (before or ())
      if not (name.endswith(suffix) and between and scores_name in trace):
        continue
      scores, chosen = (_rows(trace, key)[found.position] for key in (scores_name, name))
      won = np.isin(np.arange(len(scores)), chosen)
      gap = scores[won].min(initial=np.inf) - scores[~won].max(initial=-np.inf)
      if abs(gap) <= 2 * tolerance * max(np.abs(scores).max(), 1):
        detail = f"{found.detail}, after {name} was decided by {gap:.1e}"
        return dataclasses.replace(found, near_tie=True, detail=detail)
  return None
