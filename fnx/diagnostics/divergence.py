"""Finding where two traces part, and whether that is anyone's fault."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fnx.diagnostics import ties
from fnx.diagnostics.traces import IMAGE_INDICES, Activations, layer_of, place, rows_of
from fnx.errors import FnxError, check_number
from fnx.validation.arguments import checked
from fnx.weights.tree import TOWER

_EXACT = (".row_ids", ".position_ids")
_IDS = (*ties.CHOICES, *_EXACT)
_OF_THE_TOKENS_ALONE = (".row_ids", ".ple_embedding", ".position_ids")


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
  If a near-tie comes first, but something differs that it cannot explain, that is named instead.
  """
  check_number("tolerance", tolerance, 0)
  if not all(np.size(trace.get("tokens", ())) for trace in (a, b)):
    raise FnxError("a trace has no tokens, so there is nothing to compare")
  if not np.array_equal(np.ravel(a["tokens"]), np.ravel(b["tokens"])):
    raise FnxError("the traces are of different tokens")
  if (indices := a.get(IMAGE_INDICES, b.get(IMAGE_INDICES))) is not None:  # one's will do for both
    a, b = ({IMAGE_INDICES: indices, **each} for each in (a, b))
  names = sorted((name for name in a if name in b and place(name)), key=lambda n: place(n) or ())
  if not names:
    raise FnxError("the traces share no activation; see docs/porting.md for the names")

  partings = {}
  by_layer: dict[str, np.ndarray] = {}
  for name in names:
    ours = rows_of(a, name)
    theirs = rows_of(b, name)
    if ours.shape != theirs.shape:
      raise FnxError(f"{name} has shape {list(np.shape(a[name]))} and {list(np.shape(b[name]))}")
    if name.endswith(ties.CHOICES):  # they are sets
      differs = (np.sort(ours) != np.sort(theirs)).any(1)
    elif name.endswith(_EXACT):
      differs = (ours != theirs).any(1)
    else:
      errors = _errors(ours, theirs)
      differs = errors > tolerance
      worst = by_layer.setdefault(layer_of(name), np.zeros(np.size(a["tokens"])))[: len(errors)]
      np.maximum(worst, errors, out=worst)
    if differs.any():
      partings[name] = int(differs.argmax())
  first = _Judge(a, b, partings, tolerance).first_among(names)
  return Comparison(first, by_layer, names, sorted({*a, *b} - {*names, "tokens", IMAGE_INDICES}))


@dataclasses.dataclass(frozen=True)
class _Judge:
  a: Activations
  b: Activations
  partings: dict[str, int]  # each name's first position that differs
  tolerance: float

  def first_among(self, names: Sequence[str]) -> Divergence | None:
    if not (parted := [name for name in names if name in self.partings]):
      return None
    if (name := parted[0]).startswith(TOWER):  # in an image, a fault spreads to earlier tokens too
      return Divergence(name, self.partings[name], False, self._describe(name, self.partings[name]))
    # The head's row i depends on the trunk at i only, and its names come last.
    name = min(parted, key=self.partings.__getitem__)
    index = names.index(name)
    position = self.partings[name]
    detail = self._describe(name, position)
    if name.endswith(ties.CHOICES):
      candidates = self._recorded_tie(name, position)
    elif name.endswith(_OF_THE_TOKENS_ALONE):
      candidates = []
    else:
      candidates = self._unrecorded_ties(names[index - 1] if index else None, name, position)

    found = Divergence(name, position, False, detail)
    for choice, swaps, remark in candidates:
      # A choice cannot touch what is computed before it, at any position.
      untouched = [x for i, x in enumerate(names) if i < index or x.endswith(_OF_THE_TOKENS_ALONE)]
      if (earlier := self.first_among(untouched)) and not earlier.near_tie:
        return earlier
      if not (unexplained := self._first_beyond_reach(choice, swaps, names[index:])):
        return Divergence(name, position, True, f"{detail}, {remark}")
      found = unexplained
    return found

  def _rows(self, name: str, position: int) -> tuple[np.ndarray, np.ndarray]:
    return rows_of(self.a, name)[position], rows_of(self.b, name)[position]

  def _describe(self, name: str, position: int) -> str:
    ours, theirs = self._rows(name, position)
    if name.endswith(".row_ids"):
      head = int((ours != theirs).argmax())
      return f"head {head} reads row {ours[head]:.0f} in A and {theirs[head]:.0f} in B"
    if name.endswith(".position_ids"):
      return f"the positions are {ours.astype(int)} in A and {theirs.astype(int)} in B"
    if not name.endswith(ties.CHOICES):
      return f"the error is {_errors(ours[None], theirs[None])[0]:.2e}"
    only_a, only_b = (", ".join(f"{x:.0f}" for x in ids) for ids in _swapped(ours, theirs))
    detail = f"A chose [{only_a}] where B chose [{only_b}]"
    scores = ties.Choice(self.a, name, position).scores_name
    has_scores = scores in self.a or scores in self.b
    return detail if has_scores else f"{detail}; neither trace has {scores}"

  def _recorded_tie(self, name: str, position: int) -> list[tuple[ties.Choice, int, str]]:
    """Both traces hold the choices. They tie if those that were swapped have like scores."""
    only_a, only_b = _swapped(*self._rows(name, position))
    swapped = np.concatenate([only_a, only_b])
    choices = (ties.Choice(trace, name, position) for trace in (self.a, self.b))
    choice = next((each for each in choices if each.scores_name in each.trace), None)
    if not choice or not 0 < len(only_a) == len(only_b):
      return []
    scores = rows_of(choice.trace, choice.scores_name)[position]
    if not np.isin(swapped, np.arange(len(scores))).all():
      return []
    gap = np.ptp(scores[swapped.astype(int)]) / max(np.abs(scores).max(), 1)
    return [(choice, len(only_a), f"{gap:.1e} apart in score")] if gap <= 2 * self.tolerance else []

  def _unrecorded_ties(
    self, agreed: str | None, name: str, position: int
  ) -> list[tuple[ties.Choice, int, str]]:
    """Those known to one trace only, between the last name that `agreed` and this one."""
    return [
      (choice, 1, f"after {choice.name} was decided by {lead:.1e}")
      for trace in (self.a, self.b)
      for choice in ties.choices_between(trace, agreed, name, position)
      if (lead := choice.lead()) <= 2 * self.tolerance
    ]

  def _first_beyond_reach(
    self, choice: ties.Choice, swaps: int, names: Sequence[str]
  ) -> Divergence | None:
    found = []
    for name in (x for x in names if x in self.partings and not x.endswith(_IDS)):
      rows = rows_of(self.a, name), rows_of(self.b, name)
      if beyond := ties.first_beyond_reach(choice, swaps, name, *rows):
        position, how = beyond
        detail = f"{how}, which the near-tie at {choice.position} in {choice.name} cannot explain"
        found.append(Divergence(name, position, False, detail))
    return min(found, key=lambda each: each.position, default=None)


def _swapped(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  return np.setdiff1d(ours, theirs), np.setdiff1d(theirs, ours)


def _errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
  with np.errstate(invalid="ignore"):
    scale = np.maximum(np.maximum(np.abs(ours), np.abs(theirs)).max(1), 1)
    return np.nan_to_num(np.abs(ours - theirs).max(1) / scale, nan=np.inf, posinf=np.inf)
