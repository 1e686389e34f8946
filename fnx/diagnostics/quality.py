"""How two models' predictions differ, tallied in a fixed amount of memory.

Neighbouring positions are not independent. So they are tallied in spans, and the intervals come
from drawing whole spans again: a block bootstrap.
"""

import dataclasses

import numpy as np

from fnx.diagnostics.observations import NO_TOKEN, Observed

_SHORTEST_SPAN = 16
_MOST_SPANS = 128  # when they are all full, neighbours merge
_FEWEST_SPANS = 4  # for an interval
_RESAMPLES = 1000
_ROWS_AT_ONCE = 8  # in float64
_OFFSET_BINS = 64
# Bin 0 holds what is below them all. Neighbours are 1% apart.
KL_EDGES = np.geomspace(1e-16, 1e4, 4630)
_SUMS = ("positions", "targets", "loss_a", "loss_b", "kl", "top1", "experts")

Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Difference:
  document: int
  position: int
  block: str  # the first whose output differs there, or "lm_head"


class Tally:
  def __init__(self, context: int) -> None:
    self.positions = 0
    self.differing = 0
    self.first: Difference | None = None
    self.worst = 0.0
    self.worst_at = 0, 0
    self.offset_step = -(-context // _OFFSET_BINS)
    self.by_offset = np.zeros((2, _OFFSET_BINS))  # the count, and the sum of KL
    self._span = _SHORTEST_SPAN
    self._spans = np.zeros((_MOST_SPANS, len(_SUMS) + len(KL_EDGES) + 1))

  def add(self, a: Observed, b: Observed) -> None:
    at = a.rows["place"]
    ours = a.rows["logits"]
    theirs = b.rows["logits"]
    differs = (ours.view(np.uint32) != theirs.view(np.uint32)).any(1)
    self.differing += int(differs.sum())
    if differs.any() and not self.first:
      self.first = _difference(a, b, int(differs.argmax()))

    pieces = (slice(i, i + _ROWS_AT_ONCE) for i in range(0, len(at), _ROWS_AT_ONCE))
    losses = [_losses(ours[rows], theirs[rows], at["next"][rows]) for rows in pieces]
    loss_a, loss_b, kl = np.concatenate(losses, axis=1)
    if kl.max() > self.worst:
      self.worst = float(kl.max())
      self.worst_at = int(at["document"][kl.argmax()]), int(at["position"][kl.argmax()])
    np.add.at(self.by_offset.T, at["offset"] // self.offset_step, np.c_[np.ones(len(kl)), kl])

    top1 = ours.argmax(1) == theirs.argmax(1)
    terms = np.ones(len(kl)), at["next"] != NO_TOKEN, loss_a, loss_b, kl, top1, _agreement(a, b)
    while self.positions + len(kl) > _MOST_SPANS * self._span:
      merged = self._spans[::2] + self._spans[1::2]
      self._spans = np.concatenate([merged, np.zeros_like(merged)])
      self._span *= 2
    spans = (self.positions + np.arange(len(kl))) // self._span
    np.add.at(self._spans[:, : len(_SUMS)], spans, np.transpose(terms))
    np.add.at(self._spans, (spans, len(_SUMS) + np.searchsorted(KL_EDGES, kl)), 1)
    self.positions += len(kl)

  @property
  def kl_counts(self) -> np.ndarray:
    return self._spans[:, len(_SUMS) :].sum(0)

  def estimates(self) -> tuple[dict[str, float | None], dict[str, Interval]]:
    """Each figure, and where there are enough spans its 95% interval."""
    spans = self._spans[: -(-self.positions // self._span)]
    figures = {name: float(x[0]) for name, x in self._figures(spans.sum(0)[None]).items()}
    known = [name for name, value in figures.items() if not np.isnan(value)]
    intervals = {}
    if len(spans) >= _FEWEST_SPANS:
      chances = np.full(len(spans), 1 / len(spans))
      times_drawn = np.random.default_rng(0).multinomial(len(spans), chances, _RESAMPLES)
      drawn = self._figures(times_drawn @ spans)
      for name in known:
        low, high = np.nanquantile(drawn[name], [0.025, 0.975], method="nearest").tolist()
        intervals[name] = low, high
    return {name: figures[name] if name in known else None for name in figures}, intervals

  def _figures(self, totals: np.ndarray) -> dict[str, np.ndarray]:
    sums = dict(zip(_SUMS, totals.T, strict=False))
    below = totals[:, len(_SUMS) :].cumsum(1) / sums["positions"][:, None]
    middles = np.minimum([0, *np.sqrt(KL_EDGES[1:] * KL_EDGES[:-1]), np.inf], self.worst)
    with np.errstate(invalid="ignore", over="ignore"):  # lone tokens have no perplexity
      return {
        "perplexity_a": np.exp(sums["loss_a"] / sums["targets"]),
        "perplexity_b": np.exp(sums["loss_b"] / sums["targets"]),
        "perplexity_ratio": np.exp((sums["loss_b"] - sums["loss_a"]) / sums["targets"]),
        "kl_mean": sums["kl"] / sums["positions"],
        "kl_median": middles[(below >= 0.5).argmax(1)],
        "kl_p99": middles[(below >= 0.99).argmax(1)],
        "top1_agreement": sums["top1"] / sums["positions"],
        "expert_agreement": sums["experts"] / sums["positions"],
      }


def _difference(a: Observed, b: Observed, row: int) -> Difference:
  ours, theirs = (dict(zip(x.layout.blocks, x.rows["checksums"][row], strict=True)) for x in (a, b))
  block = next((name for name in ours if ours[name] != theirs.get(name)), "lm_head")
  at = a.rows["place"][row]
  return Difference(int(at["document"]), int(at["position"]), block)


def _losses(ours: np.ndarray, theirs: np.ndarray, targets: np.ndarray) -> np.ndarray:
  """[3, N]: each model's loss on the next token, and KL(A || B), all in nats."""
  log_a, log_b = map(_log_softmax, (ours, theirs))
  kl = np.maximum((np.exp(log_a) * (log_a - log_b)).sum(1), 0)
  picked = np.arange(len(targets)), targets
  return np.array([*(-logs[picked] * (targets != NO_TOKEN) for logs in (log_a, log_b)), kl])


def _log_softmax(logits: np.ndarray) -> np.ndarray:
  shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
  return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _agreement(a: Observed, b: Observed) -> np.ndarray:
  """The share of routed experts that both chose. It is NaN unless their ids mean the same."""
  if (a.layout.layers, a.layout.experts) != (b.layout.layers, b.layout.experts):
    return np.full(len(a.rows), np.nan)
  is_shared = (a.rows["experts"][..., None] == b.rows["experts"][..., None, :]).any(-1)
  return is_shared.sum(-1).mean(-1) / max(a.layout.routed, b.layout.routed)
