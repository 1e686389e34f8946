"""What another engine says of a sequence, tokens and top-k log-probabilities, as JSON Lines."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import pydantic

from fnx.errors import FnxError
from fnx.storage.paths import UserPath, read_text, user_path
from fnx.storage.staging import write_file
from fnx.validation.arguments import checked, checked_fields
from fnx.validation.json_files import Fields, Flag, TokenId, parse_object, typed

MOST_ALTERNATIVES = 1024
UNNAMED = "all lines"


@checked_fields
@dataclasses.dataclass(frozen=True)
class Sample:
  """A sequence, with the log-probabilities that another engine gave it.

  `top_logprobs` line up with the end of `tokens`, so the last token was drawn from the last.

  Each maps token ids to log-probabilities, and may be empty. Samples of one `probe` are judged
  together. From `greedy_from` on, each token is said to be the engine's likeliest.
  """

  tokens: Sequence[int]
  top_logprobs: Sequence[Mapping[int, float]]
  probe: str = UNNAMED
  greedy_from: int | None = None

  def __post_init__(self) -> None:
    if len(self.top_logprobs) >= max(len(self.tokens), 1):
      raise FnxError(
        f"{len(self.tokens)} tokens have {len(self.top_logprobs)} rows of log-probabilities, but"
        " the first token has none; give the prompt's tokens too"
      )
    if (most := max(map(len, self.top_logprobs), default=0)) > MOST_ALTERNATIVES:
      raise FnxError(f"a token may have {MOST_ALTERNATIVES} alternatives, not {most}")


_Spelt = Annotated[TokenId, pydantic.Strict(False)]  # JSON's keys are strings
_Pair = Annotated[tuple[TokenId, float], pydantic.Strict(False)]


class _Line(Fields):
  prompt: list[TokenId] = []
  tokens: list[TokenId]
  top_logprobs: list[dict[_Spelt, float] | list[_Pair] | None] | None = None
  logprobs: list[float | None] | None = None
  probe: str = UNNAMED
  greedy: Flag = False

  def sample(self) -> Sample:
    tokens = self.prompt + self.tokens
    rows = [dict(row or {}) for row in self.top_logprobs or [None] * len(self.logprobs or ())]
    if not rows:
      raise FnxError("it has neither top_logprobs nor logprobs")
    if self.logprobs and len(self.logprobs) != len(rows):
      raise FnxError(f"it has {len(self.logprobs)} logprobs for {len(rows)} top_logprobs")
    for row, token, own in zip(rows[::-1], tokens[::-1], (self.logprobs or [])[::-1], strict=False):
      row.update({} if own is None else {token: own})
    if len(rows) == len(tokens) and not rows[0]:  # an echo has a null for the first token
      del rows[0]
    if self.greedy and not self.prompt:
      raise FnxError("greedy needs prompt, to tell where the reply starts")
    return Sample(tokens, rows, self.probe, len(self.prompt) if self.greedy else None)


@checked
def read_samples(path: UserPath) -> list[Sample]:
  samples = []
  for number, text in enumerate(read_text(path).split("\n"), 1):
    if text.strip():
      name = f"line {number} of {path}"
      line = typed(_Line, parse_object(text, name), name)
      try:
        samples.append(line.sample())
      except FnxError as error:
        raise FnxError(f"{name}: {error}") from error
  if not samples:
    raise FnxError(f"{path} holds no line")
  return samples


@checked
def write_samples(path: UserPath, samples: Iterable[Sample]) -> None:
  def line(sample: Sample) -> str:
    tokens = list(map(int, sample.tokens))
    start = sample.greedy_from or 0
    rows = [{int(x): float(p) for x, p in row.items()} for row in sample.top_logprobs]
    fields = {"probe": sample.probe, "prompt": tokens[:start], "tokens": tokens[start:]}
    return json.dumps(fields | {"greedy": bool(start), "top_logprobs": rows}) + "\n"

  write_file(user_path(path), "".join(map(line, samples)).encode())
