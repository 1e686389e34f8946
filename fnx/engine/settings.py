"""What a request asks for."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from fnx.errors import FnxError
from fnx.speculative import DEEPEST
from fnx.speculative.sampler import RANGES, check_sampling
from fnx.validation.arguments import Positive, Within, checked_fields


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
  """What a request asks for. A setting of the sampler that is left at None is the checkpoint's."""

  max_tokens: Positive = 64
  depth: Annotated[int, Within(0, DEEPEST)] | None = None  # drafts in a round. None: those that pay
  temperature: float | None = None  # 0 is greedy
  seed: Annotated[int, Within(0, 2**64 - 1)] = 0
  top_k: int | None = None  # 0 is off
  top_p: float | None = None
  min_p: float | None = None
  presence_penalty: float | None = None
  repetition_penalty: float | None = None
  frequency_penalty: float | None = None
  logit_bias: Mapping[int, float] | None = None
  thinking_budget: Annotated[int, Within(0, 2**30)] | None = None  # tokens until thinking is closed
  stop: str | Sequence[str] | None = None
  stop_tokens: Iterable[int] | None = None
  logprobs: int | None = None  # how many alternatives to list beside each token's log-probability
  echo: bool = False  # whether to give the prompt's log-probabilities too
  sampled_logprobs: bool = False  # whether to give those with which the sampler drew each token
  routing: bool = False  # whether to give each token's experts and table rows
  cache_salt: str = ""  # a request shares saved prefixes only with those of the same salt

  def __post_init__(self) -> None:
    check_sampling(self.sampling)
    if self.echo and self.logprobs is None:
      raise FnxError("echo gives the prompt's log-probabilities, so it needs logprobs")

  @property
  def needs_every_token(self) -> bool:
    """Whether the whole model must run for all of the prompt."""
    return bool(self.echo or self.routing)

  @property
  def needs_every_round(self) -> bool:
    """Whether the host must see a round's tokens or logits before the next round runs."""
    return bool(self.stop or self.sampled_logprobs) or self.logprobs is not None

  @property
  def sampling(self) -> dict[str, Any]:
    """Those that are given and shape the distribution, as `Sampler.of` takes them."""
    names = *RANGES, "logit_bias"
    return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completed(Settings):
  """With the checkpoint's defaults, and checked against its vocabulary."""

  stop: tuple[str, ...] = ()
  stop_tokens: frozenset[int] = frozenset()
