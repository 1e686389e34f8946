"""The result of a comparison, as figures, a table and a plot."""

import dataclasses
from typing import Any

import humanize
import numpy as np

from fnx.diagnostics import plots
from fnx.diagnostics.baselines import Origin
from fnx.diagnostics.quality import KL_EDGES, Difference, Interval, Tally
from fnx.diagnostics.replies import Replies
from fnx.diagnostics.speeds import Speed
from fnx.ops.arithmetic import describe
from fnx.storage.paths import UserPath
from fnx.validation.arguments import checked

# Each figure's label and format.
_ROWS = {
  "perplexity_a": ("perplexity of A", ".4f"),
  "perplexity_b": ("perplexity of B", ".4f"),
  "perplexity_ratio": ("B's over A's", ".4f"),
  "kl_mean": ("KL(A || B) in nats, mean", ".2e"),
  "kl_median": ("  median", ".2e"),
  "kl_p99": ("  99th percentile", ".2e"),
  "kl_max": ("  worst", ".2e"),
  "top1_agreement": ("same likeliest token", ".2%"),
  "expert_agreement": ("same routed experts", ".2%"),
}
_SIZES = {"weights": "weights", "table": "n-gram table", "state": "state of one window"}
_BINS_PER_BAR = 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
  """How two models differ in bits, quality and speed.

  `print` it for a table. `intervals` has each figure's 95% interval, from 49 positions on.
  """

  replies: Replies | None = None  # those that were timed
  positions: int
  differing: int  # positions at which some bit of the logits differs
  first_difference: Difference | None
  perplexity_a: float | None  # None if no document has a second token
  perplexity_b: float | None
  perplexity_ratio: float | None
  kl_mean: float
  kl_median: float  # this and the next are within 0.5%
  kl_p99: float
  kl_max: float
  kl_max_at: tuple[int, int]  # the document and the position
  top1_agreement: float
  expert_agreement: float | None  # None unless both have the same layers and experts
  intervals: dict[str, Interval]
  speed: Speed | None
  backend_a: str | None = None  # None for a baseline that is older than arithmetic 1
  backend_b: str | None = None
  arithmetic_a: int | None = None  # None for bits of its own
  arithmetic_b: int | None = None
  in_xla: tuple[str, ...] = ()  # each part that ran outside the kernels, and why
  has_parts: bool = False
  bytes_a: dict[str, int] | None = None  # of the weights, the table and one sequence's state
  bytes_b: dict[str, int] | None = None
  _tally: Tally = dataclasses.field(repr=False, compare=False)

  @classmethod
  def of_tally(
    cls, tally: Tally, speed: Speed | None, replies: Replies | None, a: Origin, b: Origin
  ) -> "Report":
    figures: Any
    figures, intervals = tally.estimates()
    return cls(
      positions=tally.positions,
      differing=tally.differing,
      first_difference=tally.first,
      kl_max=tally.worst,
      kl_max_at=tally.worst_at,
      intervals=intervals,
      speed=speed,
      replies=replies,
      has_parts=a.has_parts or b.has_parts,
      bytes_a=a.sizes.model_dump() if a.sizes else None,
      bytes_b=b.sizes.model_dump() if b.sizes else None,
      backend_a=a.backend,
      backend_b=b.backend,
      arithmetic_a=a.arithmetic,
      arithmetic_b=b.arithmetic,
      in_xla=(*(f"In A, {x}" for x in a.in_xla), *(f"In B, {x}" for x in b.in_xla)),
      _tally=tally,
      **figures,
    )

  @property
  def same_replies(self) -> bool | None:
    """None if nothing was timed."""
    return not self.replies.differing if self.replies else None

  @property
  def same_bits(self) -> bool:
    return not self.differing

  @property
  def arithmetic_changed(self) -> bool:
    """Whether bits would differ even if A and B were the same model."""
    return (self.arithmetic_a or self.backend_a) != (self.arithmetic_b or self.backend_b)

  def as_json(self) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(self, _tally=None))  # type: ignore[arg-type]
    del fields["_tally"]
    verdicts = {x: getattr(self, x) for x in ("same_replies", "same_bits", "arithmetic_changed")}
    return verdicts | fields

  def __str__(self) -> str:
    verdicts = [*self._replies(), *self._bits(), *self._arithmetic()]
    return "\n".join([*verdicts, "", *self._quality(), *self._sizes(), *self._speed()])

  def _replies(self) -> list[str]:
    if self.replies:
      return self.replies.lines()
    unknown = "Replies: none were compared, and a part may change only those. Give repeats."
    return [unknown] * (self.has_parts and self.same_bits)

  def _bits(self) -> list[str]:
    if not (first := self.first_difference):
      if self.same_replies is False:
        return [f"Bits: only the logits of the corpus agree, at all {self.positions:,} positions."]
      return [f"Bits: the same at all {self.positions:,} positions."]
    return [
      f"Bits: they differ at {self.differing:,} of {self.positions:,} positions,"
      f" first at position {first.position} of document {first.document}, in {first.block}."
    ]

  def _arithmetic(self) -> list[str]:
    a = f"{self.backend_a}, with {describe(self.arithmetic_a)}"
    b = f"{self.backend_b}, with {describe(self.arithmetic_b)}"
    a = a if self.backend_a else "an earlier release of fnx"
    lines = [f"Both ran on {b}." if a == b else f"A ran on {a}. B ran on {b}."]
    if self.arithmetic_changed:
      lines.append("The arithmetic changed, so a bit that differs need not be B's doing.")
    if not self.backend_a:
      lines.append("Save the baseline again to compare bits.")
    return [*lines, *(f"{line}." for line in self.in_xla)]

  def _quality(self) -> list[str]:
    lines = [f"{'Quality':28}{'':>10}  95% interval" if self.intervals else "Quality"]
    for name, (label, form) in _ROWS.items():
      if (value := getattr(self, name)) is not None:
        spread = " to ".join(format(end, form) for end in self.intervals.get(name, ()))
        lines.append(f"  {label:26}{value:>10{form}}  {spread}".rstrip())
    return lines

  def _sizes(self) -> list[str]:
    if not (self.bytes_a and self.bytes_b):
      return []
    lines = ["", f"{'Size':28}{'A':>10}{'B':>10}"]
    for name, label in _SIZES.items():
      a, b = (humanize.naturalsize(x[name], format="%.2f") for x in (self.bytes_a, self.bytes_b))
      lines.append(f"  {label:26}{a:>10}{b:>10}")
    return lines

  def _speed(self) -> list[str]:
    if not (speed := self.speed):
      return []
    lines = ["", f"{'Speed':28}{'A':>10}{'B':>10}"]
    for label, (a, b), form, verdict in (
      ("prefill, tokens/s", speed.prefill_tok_s, ",.1f", speed.prefill_verdict),
      ("decode, tokens/s", speed.decode_tok_s, ",.1f", speed.decode_verdict),
      ("tokens per round", speed.tokens_per_round, ".2f", None),
    ):
      said = {"same": "no clear difference", None: ""}.get(verdict, f"B is {verdict}")
      said += ", with other replies" * (verdict == "faster" and not speed.same_tokens)
      lines.append(f"  {label:26}{a:>10{form}}{b:>10{form}}  {said}".rstrip())
    lines.append(f"  The timed replies have {'the same' if speed.same_tokens else 'other'} tokens.")
    if not speed.decode_verdict:
      lines.append("  A was timed apart from B, so there is no verdict.")
    return lines

  @checked
  def plot(self, path: UserPath) -> None:
    """`path` names a .png or a .pdf file."""
    with plots.figure([plots.checked_path(path)], 3 if self.speed else 2) as axes:
      self._plot_distribution(axes[0])
      self._plot_by_position(axes[1])
      if self.speed:
        _plot_speed(axes[2], self.speed)

  def _plot_distribution(self, axes: Any) -> None:
    zeros, *counts, _ = 100 * self._tally.kl_counts / self.positions
    starts = np.arange(0, len(counts), _BINS_PER_BAR)
    bars = np.add.reduceat(counts, starts)
    axes.set(xscale="log", xlabel="KL(A || B), nats", ylabel="positions, %")
    axes.set_title(f"Divergence (none at {zeros:.0f}%)" if zeros else "Divergence")
    if len(used := np.flatnonzero(bars)):
      edges = KL_EDGES[[*starts, -1]]
      axes.stairs(bars[used[0] : used[-1] + 1], edges[used[0] : used[-1] + 2], fill=True)
      axes.axvline(self.kl_mean, color="black", linewidth=1, label="mean")
      axes.legend(frameon=False)

  def _plot_by_position(self, axes: Any) -> None:
    counts, sums = self._tally.by_offset
    seen = np.flatnonzero(counts)
    axes.plot((seen + 0.5) * self._tally.offset_step, sums[seen] / counts[seen], marker=".")
    axes.set(xlabel="position in the window, tokens", ylabel="mean KL(A || B), nats")
    axes.set(title="Divergence along the context", xlim=(0, None), ylim=(0, None))


def _plot_speed(axes: Any, speed: Speed) -> None:
  for place, key in enumerate(("prefill_tok_s", "decode_tok_s")):
    median = getattr(speed, key)[0] or 1
    for side, (name, passes) in enumerate(zip("AB", speed.passes, strict=True)):
      speeds = [measured[key] / median for measured in passes]
      places = [place + 0.3 * side - 0.15] * len(speeds)
      axes.plot(places, speeds, "o", color=f"C{side}", alpha=0.6, label=None if place else name)
  axes.set(xticks=[0, 1], xticklabels=["prefill", "decode"], xlim=(-0.5, 1.5), ylim=(0, None))
  axes.set(title="Speed in each pass", xlabel="phase", ylabel="tokens/s, over A's median")
  axes.legend(frameon=False, loc="lower center", ncols=2)
