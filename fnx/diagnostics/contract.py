"""The exactness contract, run on this machine's back end with a given model."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.engine import Engine, Generation
from fnx.engine.drafting import STRATEGIES
from fnx.model import Parts
from fnx.reference import ReferenceDecoder
from fnx.speculative import SameDraw
from fnx.validation.arguments import checked
from fnx.weights import Weights

_NEW_TOKENS = 24
_BOUND = 1e-4
# Hot enough for even a random head to agree with its trunk now and then.
_SAMPLED: dict[str, Any] = {"temperature": 2.0, "seed": 1, "presence_penalty": 0.5}


@dataclasses.dataclass(frozen=True)
class Outcome:
  rule: int
  claim: str
  passed: bool
  detail: str


@checked
def check_contract(
  weights: Weights, backend: str = "auto", parts: Parts | None = None
) -> Iterator[Outcome]:
  """Rules 1 and 2, an outcome at a time. A reply is compared by tokens and by final logits.

  Under another acceptance rule, drafts are compared with each other: they give up serial's tokens.
  """
  # Each reply leaves a prefix checkpoint, which is where its final logits are read.
  engine = Engine(weights, prefix_budget=2**62, backend=backend, parts=parts)
  prompt = _prompt(weights.config)
  whole = engine.score(prompt)
  for chunk in (1, 7):
    differing = (engine.score(prompt, chunk=chunk).view(np.uint32) != whole.view(np.uint32)).any(1)
    detail = f"{differing.sum()} of {len(prompt)} positions differ"
    yield Outcome(1, f"chunks of {chunk} = chunks of 64", not differing.any(), detail)

  def observe(text: np.ndarray, result: Generation) -> tuple[list[int], bytes]:
    fed = np.concatenate([text, result.tokens[:-1]])
    saved = [entry for entry in engine.prefixes if np.array_equal(entry.tokens, fed)]
    return result.tokens, saved[-1].arrays["logits"].tobytes()

  def cold(text: np.ndarray, **settings: Any) -> tuple[Generation, tuple[list[int], bytes]]:
    engine.prefixes.clear()
    result = engine.generate(text, _NEW_TOKENS, stop_tokens=[], **settings)
    return result, observe(text, result)

  drafter = "mtp" if weights.config.mtp_num_hidden_layers else "lookup"
  drafted: Callable[..., Any] = functools.partial(cold, drafter=drafter)
  result, seen = drafted(prompt, temperature=0.0)
  same = seen == cold(prompt, depth=0, temperature=0.0)[1]
  yield Outcome(2, "drafted = serial, greedy", same, _drafts(result))
  is_serial = engine.model.parts.acceptance in (None, SameDraw())
  _, serial = cold(prompt, depth=0, **_SAMPLED) if is_serial else drafted(prompt, **_SAMPLED)
  claim = "drafted = serial" if is_serial else "drafted = drafted"
  for rollback in STRATEGIES:
    result, seen = drafted(prompt, rollback=rollback, **_SAMPLED)
    yield Outcome(2, f"{claim}, sampled, {rollback} rollback", seen == serial, _drafts(result))

  shorter = prompt[:-5]
  common = {"max_tokens": _NEW_TOKENS, "stop_tokens": [], **_SAMPLED}
  _, solo = drafted(shorter, **_SAMPLED)
  engine.prefixes.clear()
  batch = engine.batch(2, drafter=drafter)
  first = batch.submit(prompt, **common)
  second = batch.submit(shorter, **common)
  same = (observe(prompt, first.result()), observe(shorter, second.result())) == (serial, solo)
  yield Outcome(1, "batched = solo", same, f"prompts of {len(prompt)} and {len(shorter)} tokens")

  turn = np.concatenate([prompt, serial[0], prompt[:3]])
  resumed = engine.generate(turn, drafter=drafter, **common)
  seen = observe(turn, resumed)
  fresh, expected = drafted(turn, **_SAMPLED)
  same = seen == expected and resumed.accepted == fresh.accepted and resumed.cached_tokens > 0
  yield Outcome(1, "resumed = fresh", same, f"{resumed.cached_tokens} of {len(turn)} tokens cached")


@checked
def check_reference(weights: Weights, backend: str = "auto") -> Outcome:
  """Rule 3, for float32 weights."""
  prompt = _prompt(weights.config)
  reference = ReferenceDecoder(weights.config, weights.tensors())
  rows = zip(Engine(weights, backend=backend).score(prompt), reference.score(prompt), strict=True)
  errors = np.array([np.abs(found - expected).max() for found, expected in rows])
  tie = reference.first_near_tie()
  worst = errors[:tie].max(initial=0)
  detail = f"largest error {worst:.1e}" + ("" if tie is None else f", up to a near-tie at {tie}")
  return Outcome(3, f"float32 within {_BOUND:.0e} of the reference", bool(worst <= _BOUND), detail)


def _prompt(config: Config) -> np.ndarray:
  """Long enough for block selection, with an end-of-text token and a repeated span."""
  length = min(config.indexer_budget + 43, config.context_limit - 2 * _NEW_TOKENS - 3)
  tokens = np.random.default_rng(0).integers(config.vocab_size, size=max(length, 16))
  tokens[3], tokens[-4:] = config.eos_token_id, tokens[5:9]
  return tokens


def _drafts(result: Generation) -> str:
  return f"{result.accepted} of {result.drafted} drafts accepted"
