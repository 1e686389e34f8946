"""Timing the same requests on two engines."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fnx.diagnostics import harness
from fnx.engine import Engine
from fnx.errors import FnxError
from fnx.speculative import USUAL_DEPTH

PROMPT_TOKENS = 512
REPLY_TOKENS = 64
_FIXED = ("prompt", "seed", "stop_tokens", "stop", "on_tokens")

Settings = Mapping[str, Any]  # keywords of `Engine.generate`
Passes = list[Mapping[str, float]]


@dataclasses.dataclass(frozen=True)
class Timings:
  prompt: list[int]
  trial: harness.Trial
  replies: list[list[int]]


@dataclasses.dataclass(frozen=True)
class Speed:
  """Pairs are A's and B's medians. A verdict is on B, and is None if they did not alternate."""

  prefill_tok_s: tuple[float, float]
  decode_tok_s: tuple[float, float]
  tokens_per_round: tuple[float, float]
  prefill_verdict: str | None
  decode_verdict: str | None
  same_tokens: bool  # in the replies that were timed
  passes: tuple[Passes, Passes] = dataclasses.field(repr=False)

  @classmethod
  def of(cls, a: Timings, b: Timings, alternated: bool) -> "Speed":
    def medians(key: str) -> tuple[float, float]:
      return statistics.median(a.trial.values(key)), statistics.median(b.trial.values(key))

    def verdict(key: str) -> str | None:
      return b.trial.against(a.trial, key, harness.REQUEST_FLOOR_S) if alternated else None

    replies = zip(a.replies, b.replies, strict=True)
    return cls(
      prefill_tok_s=medians("prefill_tok_s"),
      decode_tok_s=medians("decode_tok_s"),
      tokens_per_round=medians("tokens_per_round"),
      prefill_verdict=verdict("prefill_s"),
      decode_verdict=verdict("decode_s"),
      same_tokens=all(x == y for pair in replies for x, y in zip(*pair, strict=False)),
      passes=(a.trial.passes, b.trial.passes),
    )


def check_settings(settings: Settings) -> None:
  if fixed := settings.keys() & _FIXED:
    raise FnxError(f"the timed requests set {min(fixed)} themselves")
  if settings.get("max_tokens") == 1:
    raise FnxError("max_tokens must be at least 2, since prefill yields the first token")


def time_requests(
  arms: Sequence[tuple[Engine, Settings]], prompt: Sequence[int], repeats: int
) -> list[Timings]:
  """Each pass has its own seed. One request that is not timed warms each engine up."""
  replies: list[list[list[int]]] = [[] for _ in arms]

  def arm(index: int) -> harness.Arm:
    def measure(number: int) -> dict[str, float]:
      tokens, measured = _request(*arms[index], prompt, number)
      replies[index].append(tokens)
      return measured

    _request(*arms[index], prompt, 0)
    return measure

  trials = harness.alternate({str(i): arm(i) for i in range(len(arms))}, repeats, "timing")
  return [Timings(list(prompt), *each) for each in zip(trials.values(), replies, strict=True)]


def fitting(engine: Engine, prompt: Sequence[int]) -> Sequence[int]:
  return prompt[: max(engine.config.context_limit // 2, 1)]


def _request(
  engine: Engine, settings: Settings, prompt: Sequence[int], seed: int
) -> tuple[list[int], dict[str, float]]:
  options = {"max_tokens": REPLY_TOKENS, **settings}
  if options.get("depth") is None:  # drafts that follow timings would differ between A and B
    options["depth"] = USUAL_DEPTH
  prefixes = engine.prefixes
  engine.prefixes = type(prefixes)(0, prefixes.grid)  # a saved prefix would skip the prefill
  try:
    result = engine.generate(fitting(engine, prompt), seed=seed, stop_tokens=[], **options)
  finally:
    engine.prefixes = prefixes
  return result.tokens, {
    "prefill_s": result.prefill_s,
    "decode_s": result.decode_s,
    "prefill_tok_s": result.prompt_tokens / result.prefill_s,
    "decode_tok_s": (len(result.tokens) - 1) / result.decode_s if result.rounds else 0.0,
    "tokens_per_round": result.tokens_per_round,
  }
