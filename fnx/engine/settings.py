"""What a request asks for."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fnx.errors import FnxError, check_integer, check_number
from fnx.speculative import DEEPEST
from fnx.validation.arguments import checked_fields

LARGEST = 1e30
_INTEGERS = {
  "max_tokens": (1,),
  "depth": (0, DEEPEST),
  "seed": (0, 2**64 - 1),
  "top_k": (0, 2**31 - 1),
  "thinking_budget": (0, 2**30),
}
_NUMBERS = {
  "temperature": (0, LARGEST),
  "top_p": (0, 1),
  "min_p": (0, 1),
  "presence_penalty": (-LARGEST, LARGEST),
  "repetition_penalty": (1 / LARGEST, LARGEST),
  "frequency_penalty": (-LARGEST, LARGEST),
}


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
  """What a request asks for. A setting that is left at None is the checkpoint's."""

  max_tokens: int = 64
  depth: int = 3  # the most drafts in a round
  temperature: float | None = None  # 0 is greedy
  seed: int = 0
  top_k: int | None = None  # 0 is off
  top_p: float | None = None
  min_p: float | None = None
  presence_penalty: float | None = None
  repetition_penalty: float | None = None
  frequency_penalty: float | None = None
  logit_bias: Mapping[int, float] | None = None
  thinking_budget: int | None = None  # the tokens after which thinking is closed
  stop: str | Sequence[str] | None = None
  stop_tokens: Iterable[int] | None = None
  logprobs: int | None = None  # how many alternatives to list beside each token's log-probability
  echo: bool = False  # whether to give the prompt's log-probabilities too
  cache_salt: str = ""  # a request shares saved prefixes only with those of the same salt

  def __post_init__(self) -> None:
    for check, ranges in ((check_integer, _INTEGERS), (check_number, _NUMBERS)):
      for name, limits in ranges.items():
        if (value := getattr(self, name)) is not None:
          check(name, value, *limits)  # type: ignore[operator]
    if self.echo and self.logprobs is None:
      raise FnxError("echo gives the prompt's log-probabilities, so it needs logprobs")

  @property
  def sampling(self) -> dict[str, Any]:
    """Those that are given, as `Sampler.of` takes them."""
    names = *_NUMBERS, "seed", "top_k", "logit_bias"
    return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completed(Settings):
  """With the checkpoint's defaults, and checked against its vocabulary."""

  stop: tuple[str, ...] = ()
  stop_tokens: frozenset[int] = frozenset()
