"""Whether two models gave the same replies, and how likely those are if they did not.

Equal logits do not settle this: a rule of acceptance or a part may change only the reply.
"""

import dataclasses
import statistics
from collections.abc import Sequence

from fnx.diagnostics.speeds import Timings, fitting
from fnx.engine import Engine


@dataclasses.dataclass(frozen=True)
class Replies:
  count: int  # of each side
  differing: int
  judge: str  # the side whose model has scored them all. It is B only if A is a baseline.
  loss_a: float | None = None  # in nats for each token. Both are None if no reply differs.
  loss_b: float | None = None

  @classmethod
  def of(cls, a: Timings, b: Timings, judge: Engine, side: str) -> "Replies":
    """A reply that only stops earlier does not differ."""
    pairs = list(zip(a.replies, b.replies, strict=True))
    differing = sum(x[: len(y)] != y[: len(x)] for x, y in pairs)
    if not differing:
      return cls(len(pairs), 0, side)
    return cls(len(pairs), differing, side, *(_loss(judge, x.prompt, x.replies) for x in (a, b)))

  def lines(self) -> list[str]:
    if not self.differing:
      return []
    lines = [
      f"Replies: {self.differing} of B's {self.count} differ from A's. Scored by {self.judge},"
      f" their loss goes from {self.loss_a:.3f} to {self.loss_b:.3f} nats a token."
    ]
    favour = "A baseline cannot score them, and a model favours its own replies."
    return lines + [favour] * (self.judge == "B")


def _loss(judge: Engine, prompt: Sequence[int], replies: list[list[int]]) -> float:
  prompt = fitting(judge, prompt)
  scores = judge.logprobs([[*prompt, *reply][: judge.config.context_limit] for reply in replies])
  return -statistics.fmean(x for each in scores for x in each.logprobs[len(prompt) - 1 :])
