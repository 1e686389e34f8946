"""Whether another engine's log-probabilities differ by more than rounding explains.

A position is an outlier if the engine strays much further there than any rounded twin does. A right
engine has a few, where it alone flips an expert. A probe fails if some part of it has too many.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fnx.config import Config
from fnx.diagnostics import rounding
from fnx.diagnostics.rounding import PRECISIONS, Deviations
from fnx.diagnostics.samples import Sample
from fnx.engine import Engine
from fnx.errors import FnxError, check_choice
from fnx.validation.arguments import checked

# transformers in bfloat16 strays 1.2 times as far as a twin, and llama.cpp in 4 bits up to 1.8.
_OUTLIER = 4
_USUAL_SHARE = 0.04  # of outliers
_FALSE_ALARM = 1e-6  # the chance of one, in each part
_STRETCH = 32  # positions in a row, of which at most half may be outliers
_GROSS = 10  # times the twins' worst anywhere. One such position is enough, if it is also off by:
_GROSS_NATS = 1.0
_PRINTED = 2e-6  # engines print about six decimals


@dataclasses.dataclass(frozen=True)
class Finding:
  """What one probe of `check_logprobs` found."""

  probe: str
  passed: bool | None  # None if there are too few positions to tell
  detail: str
  # For each position with log-probabilities: its sample, and the place of the token before them.
  samples: np.ndarray = dataclasses.field(repr=False)
  positions: np.ndarray = dataclasses.field(repr=False)
  errors: np.ndarray = dataclasses.field(repr=False)  # the root mean square, in nats
  allowed: np.ndarray = dataclasses.field(repr=False)  # an error above this is an outlier

  @property
  def outliers(self) -> int:
    return int((self.errors > self.allowed).sum())

  def __str__(self) -> str:
    verdict = {True: "pass", False: "FAIL", None: "skip"}[self.passed]
    return f"{verdict}  {self.probe:38}{self.detail}"


@checked
def check_logprobs(
  engine: Engine, samples: Sequence[Sample], *, precision: str = "bfloat16"
) -> list[Finding]:
  """A finding for each probe. `precision` is the coarsest that the other engine computes in.

  `engine` should hold the same file as the other engine, in float32.
  """
  check_choice("precision", precision, tuple(PRECISIONS))
  check_samples(engine.config, samples)
  measured = list(rounding.deviations(engine, samples, precision))
  if not all(np.isfinite(each.twins).all() for each in measured):
    raise FnxError("fnx's own logits are not finite; the weights may hold NaN or infinity")
  gross = max(_GROSS * max(each.twins.max(initial=0) for each in measured), _GROSS_NATS)
  findings = []
  for probe in dict.fromkeys(sample.probe for sample in samples):
    own = {i: measured[i] for i, sample in enumerate(samples) if sample.probe == probe}
    findings.append(_judge(engine.config, probe, samples, own, gross))
  return findings


def check_samples(config: Config, samples: Sequence[Sample]) -> None:
  if not any(row for sample in samples for row in sample.top_logprobs):
    raise FnxError("there are no log-probabilities to check")
  for number, sample in enumerate(samples, 1):
    ids = [*sample.tokens, *(token for row in sample.top_logprobs for token in row)]
    if outside := [x for x in ids if not 0 <= x < config.vocab_size]:
      known = f"the vocabulary has ids 0 to {config.vocab_size - 1}"
      raise FnxError(f"sequence {number} has token id {outside[0]}, but {known}")
    if len(sample.tokens) > config.context_limit:
      raise FnxError(f"sequence {number} is past the context limit of {config.context_limit}")


def _judge(
  config: Config,
  probe: str,
  samples: Sequence[Sample],
  measured: dict[int, Deviations],
  gross: float,
) -> Finding:
  numbers = np.concatenate([np.full(len(x.positions), i) for i, x in measured.items()])
  positions, theirs, twins = (np.concatenate(x, -1) for x in zip(*measured.values(), strict=True))
  errors = np.where(np.isnan(theirs), np.inf, theirs)
  allowed = _OUTLIER * np.maximum(twins.max(0), _PRINTED)
  is_outlier = errors > allowed

  def first(where: np.ndarray) -> str:
    index = where.argmax()
    return f"first at position {positions[index]} of sequence {numbers[index] + 1}"

  def faults() -> Iterator[str]:
    if np.isinf(errors).any():
      yield f"a log-probability is not finite, {first(np.isinf(errors))}"
    for name, part in _parts(config, samples, numbers, positions).items():
      if (count := int(is_outlier[part].sum())) >= _too_many(int(part.sum())):
        yield f"{count} of {part.sum()} positions{name} are outliers, {first(is_outlier & part)}"
    if len(errors) >= _STRETCH:
      counts = np.convolve(is_outlier, np.ones(_STRETCH), "valid")
      if counts.max() > _STRETCH / 2:
        inside = np.arange(len(errors)) >= np.argmax(counts > _STRETCH / 2)
        yield f"most of {_STRETCH} positions in a row are outliers, {first(is_outlier & inside)}"
    if (errors > gross).any():
      yield f"some are off by over {gross:.1f} nats, {first(errors > gross)}"
    is_ungreedy = np.array(list(map(_is_ungreedy, (samples[i] for i in numbers), positions)))
    if is_ungreedy.any():
      yield f"{is_ungreedy.sum()} greedy tokens are not the engine's best, {first(is_ungreedy)}"

  passed: bool | None = True
  if detail := next(faults(), ""):
    passed = False
  elif _too_many(len(errors)) > len(errors):
    passed = None
    detail = f"{len(errors)} positions are too few to tell"
  else:
    ratio = np.median(errors / np.maximum(np.median(twins, 0), _PRINTED))
    detail = f"{is_outlier.sum()} of {len(errors)} are outliers; errors are {ratio:.1f}x rounding's"
  return Finding(probe, passed, detail, numbers, positions, errors, allowed)


def _parts(
  config: Config, samples: Sequence[Sample], numbers: np.ndarray, positions: np.ndarray
) -> dict[str, np.ndarray]:
  """Where faults gather. A rare kind of position must not drown among the rest."""
  is_selecting = positions + 1 >= config.indexer_budget + config.indexer_compress_ratio
  before = [samples[i].tokens[t - 1] for i, t in zip(numbers, positions, strict=True)]
  follows_an_end = (np.array(before) == config.eos_token_id) & (positions > 0)
  return {
    " before block selection" if is_selecting.any() else "": ~is_selecting,
    " past the selection budget": is_selecting,
    " just after an end-of-text token": follows_an_end,
  }


def _is_ungreedy(sample: Sample, position: int) -> bool:
  if sample.greedy_from is None or position + 1 < sample.greedy_from:
    return False
  row = sample.top_logprobs[position + 1 - len(sample.tokens)]
  return row.get(sample.tokens[position + 1], min(row.values())) < max(row.values())


def _too_many(positions: int) -> int:
  """The fewest outliers that a right engine would hardly ever show: the binomial's tail."""
  counts = np.arange(1, positions + 1)
  steps = np.log((positions + 1 - counts) / counts * _USUAL_SHARE / (1 - _USUAL_SHARE))
  chances = np.exp(positions * math.log1p(-_USUAL_SHARE) + np.cumsum(steps))
  return 1 + int((np.cumsum(chances[::-1]) > _FALSE_ALARM).sum())
