"""The exactness contract, run on this machine's back end with a given model."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fnx.diagnostics.references import reference_for
from fnx.engine import Engine, Generation
from fnx.errors import FnxError
from fnx.images.processor import Resized
from fnx.images.prompts import Encoded, Placed
from fnx.model import Parts
from fnx.speculative import STRATEGIES, USUAL_DEPTH, SameDraw
from fnx.validation.arguments import checked
from fnx.weights import StoredTower, Weights
from fnx.weights.tower import vision_tokens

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
  If the model has a vision tower, every check is repeated with two images in the prompt.
  """
  # Each reply leaves a saved prefix, which is where its final logits are read.
  engine = Engine(weights, prefix_budget=2**62, backend=backend, parts=parts)
  text = _text_prompt(weights)
  yield from _outcomes(engine, text, text)
  if illustrated := _illustrated(weights, text):
    for outcome in _outcomes(engine, illustrated, text):
      yield dataclasses.replace(outcome, claim=f"images: {outcome.claim}")


def _outcomes(engine: Engine, prompt: Encoded, companion: Encoded) -> Iterator[Outcome]:
  """The `companion` shares a batch with the prompt."""
  whole = engine.score(prompt)
  for chunk in (1, 7):
    differing = (engine.score(prompt, chunk=chunk).view(np.uint32) != whole.view(np.uint32)).any(1)
    detail = f"{differing.sum()} of {len(prompt)} positions differ"
    yield Outcome(1, f"chunks of {chunk} = chunks of 64", not differing.any(), detail)

  # A part that tells the reply from the prompt leaves no saved prefix after the reply.
  watched: dict[str, Any] = {"logprobs": 0} if engine.model.parts.changes_logits else {}

  def observe(text: Encoded, result: Generation) -> tuple[Any, ...]:
    saved = engine.prefixes.longest(text.followed_by(result.tokens[:-1]))
    assert saved and (watched or len(saved.tokens) == len(text) + len(result.tokens) - 1)
    return result.tokens, result.logprobs, saved.arrays["logits"].tobytes()

  def cold(text: Encoded, **settings: Any) -> tuple[Generation, tuple[Any, ...]]:
    engine.prefixes.clear()
    result = engine.generate(text, _NEW_TOKENS, stop_tokens=[], **settings, **watched)
    return result, observe(text, result)

  has_head = engine.config.mtp_num_hidden_layers or engine.model.parts.drafter is not None
  drafter = "mtp" if has_head else "lookup"
  drafted: Callable[..., Any] = functools.partial(cold, drafter=drafter, depth=USUAL_DEPTH)
  result, seen = drafted(prompt, temperature=0.0)
  same = seen == cold(prompt, depth=0, temperature=0.0)[1]
  yield Outcome(2, "drafted = serial, greedy", same, _drafts(result))
  is_serial = engine.model.parts.acceptance in (None, SameDraw())
  _, serial = cold(prompt, depth=0, **_SAMPLED) if is_serial else drafted(prompt, **_SAMPLED)
  claim = "drafted = serial" if is_serial else "drafted = drafted"
  for rollback in STRATEGIES:
    result, seen = drafted(prompt, rollback=rollback, **_SAMPLED)
    yield Outcome(2, f"{claim}, sampled, {rollback} rollback", seen == serial, _drafts(result))

  shorter = companion.cut(len(companion) - 5)
  common = {"max_tokens": _NEW_TOKENS, "stop_tokens": [], **_SAMPLED, **watched}
  common["depth"] = USUAL_DEPTH
  _, solo = drafted(shorter, **_SAMPLED)
  engine.prefixes.clear()
  batch = engine.batch(2, drafter=drafter)
  first = batch.submit(prompt, **common)
  second = batch.submit(shorter, **common)
  same = (observe(prompt, first.result()), observe(shorter, second.result())) == (serial, solo)
  yield Outcome(1, "batched = solo", same, f"prompts of {len(prompt)} and {len(shorter)} tokens")

  turn = prompt.followed_by([*serial[0], *prompt.tokens[:3]])
  resumed = engine.generate(turn, drafter=drafter, **common)
  seen = observe(turn, resumed)
  fresh, expected = drafted(turn, **_SAMPLED)
  same = seen == expected and resumed.accepted == fresh.accepted and resumed.cached_tokens > 0
  yield Outcome(1, "resumed = fresh", same, f"{resumed.cached_tokens} of {len(turn)} tokens cached")

  if prompt.images:
    start, image = prompt.images[-1]
    negative = Placed(start, Resized(~image.pixels, image.token_side))
    other = Encoded(turn.tokens, (*prompt.images[:-1], negative))
    after = engine.generate(other, drafter=drafter, **common)
    seen = observe(other, after)
    same = seen == drafted(other, **_SAMPLED)[1] != expected and after.cached_tokens <= start
    yield Outcome(1, "after other pixels = fresh", same, f"{after.cached_tokens} tokens cached")


@checked
def check_reference(weights: Weights, backend: str = "auto") -> Outcome:
  """Rule 3, for float32 weights. If the model has a vision tower, the prompt has two images."""
  text = _text_prompt(weights)
  prompt = _illustrated(weights, text) or text
  reference = reference_for(weights, prompt)
  logits = Engine(weights, backend=backend).score(prompt)
  rows = zip(logits, reference.score(prompt.tokens), strict=True)
  errors = np.array([np.abs(found - expected).max() for found, expected in rows])
  tie = reference.first_near_tie()
  worst = errors[:tie].max(initial=0)
  detail = f"largest error {worst:.1e}" + ", with images" * bool(prompt.images)
  detail += "" if tie is None else f", up to a near-tie at {tie}"
  return Outcome(3, f"float32 within {_BOUND:.0e} of the reference", bool(worst <= _BOUND), detail)


def _text_prompt(weights: Weights) -> Encoded:
  """Long enough for block selection, with an end-of-text token and a repeated span."""
  config = weights.config
  length = min(config.indexer_budget + 43, config.context_limit - 2 * _NEW_TOKENS - 3)
  tokens = np.random.default_rng(0).integers(config.vocab_size, size=max(length, 16))
  tokens[3], tokens[-4:] = config.eos_token_id, tokens[5:9]
  return Encoded(tokens.astype(np.int32))


def _illustrated(weights: Weights, text: Encoded) -> Encoded | None:
  """With noise in place of some of the tokens. None for a model that takes no image."""
  if not weights.vision:
    return None
  try:
    side = StoredTower(weights).config.token_side
  except FnxError as error:
    logging.getLogger("fnx").warning("Images are not checked: %s.", error)
    return None
  pad = vision_tokens(weights.files).image_token_id
  if pad >= weights.config.vocab_size:
    logging.getLogger("fnx").warning("Images are not checked: the vocabulary has no id %d.", pad)
    return None
  tokens = text.tokens.copy()
  images = []
  # Their edges fall inside chunks and blocks, and the last ends just before decoding begins.
  for start, rows, columns in ((5, 3, 5), (len(tokens) - 7, 3, 2))[len(tokens) < 28 :]:
    pixels = np.random.default_rng(start).integers(256, size=(rows * side, columns * side, 3))
    images.append(Placed(start, Resized(pixels.astype(np.uint8), side)))
    tokens[start : images[-1].stop] = pad
  return Encoded(tokens, tuple(images))


def _drafts(result: Generation) -> str:
  return f"{result.accepted} of {result.drafted} drafts accepted"
