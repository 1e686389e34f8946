"""Two models on one corpus: whether a bit differs, what that costs, and which is faster."""

import itertools
import numbers
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from tqdm import tqdm

from fnx.diagnostics import baselines, bits, observations, speeds
from fnx.diagnostics.baselines import Origin, Sizes
from fnx.diagnostics.observations import Observed, Observer
from fnx.diagnostics.quality import Tally
from fnx.diagnostics.replies import Replies
from fnx.diagnostics.report import Report
from fnx.diagnostics.speeds import Settings, Speed
from fnx.engine import Engine
from fnx.errors import FnxError, check_integer
from fnx.model import initial_state
from fnx.programs import monkeypatches
from fnx.programs.program import eval_shape
from fnx.storage.paths import UserPath, user_path
from fnx.validation.arguments import checked
from fnx.weights.tree import mapped_bytes, nbytes

CONTEXT = 4096  # twice the published selection budget, so that selection shows
REPEATS = 3

Data = str | np.ndarray | Iterable[Any]


@checked
def compare(
  a: Engine | UserPath,
  b: Engine,
  data: Data | None = None,
  *,
  context: int | None = None,
  limit: int | None = None,
  repeats: int = REPEATS,
  settings_a: Settings | None = None,
  settings_b: Settings | None = None,
) -> Report:
  """Runs two models over a corpus, times them, and returns a `Report`.

  `a` is an engine, or the folder that `save_baseline` wrote, which then holds the corpus too.

  `data` is a document or an iterable of them, each text or token ids. A document is read in windows
  of `context` tokens, and the corpus up to `limit`. Requests are timed `repeats` times as A B B A,
  with the `settings` as keywords of `generate`. With 0, nothing is timed.
  """
  check_integer("repeats", repeats, 0)
  arms = [(b, settings_b or {})]
  baseline = None
  if isinstance(a, Engine):
    if monkeypatches.fingerprint():
      raise FnxError(
        "the code is patched for A as well as B; save A as a baseline before the patch"
      )
    arms.insert(0, (a, settings_a or {}))
    _check_vocabulary(a.config.vocab_size, b)
    context = _context(context, a, b)
    corpus = _Corpus(a, data, context, limit)
    steps = corpus.steps
    total = corpus.total
    prompt = corpus.prompt
    origin = _origin(a, context)
  else:
    given = {"data": data, "context": context, "limit": limit, "settings_a": settings_a}
    if unused := [name for name, value in given.items() if value is not None]:
      raise FnxError(f"{unused[0]} was fixed when the baseline was saved")
    baseline = baselines.Baseline(user_path(a))
    _check_vocabulary(baseline.layout.vocabulary, b)
    context = _context(baseline.context, b)
    steps = baseline.steps()
    total = baseline.positions
    origin = baseline.origin
    prompt = baseline.timings.prompt if baseline.timings else []
    repeats = len(baseline.timings.replies) // 2 if repeats and baseline.timings else 0
  for _, settings in arms:
    speeds.check_settings(settings)

  timings = speeds.time_requests(arms, prompt, repeats) if repeats else []
  if timings and baseline and baseline.timings:
    timings.insert(0, baseline.timings)
  tally = Tally(context)
  observe = Observer(b, context, "B")
  for step in _with_progress(steps, "comparing", total):
    tally.add(step, observe(step.rows["place"]))
  speed = Speed.of(timings[0], timings[1], alternated=not baseline) if timings else None
  judge = (a, "A") if isinstance(a, Engine) else (b, "B")
  replies = Replies.of(timings[0], timings[1], *judge) if timings else None
  return Report.of_tally(tally, speed, replies, origin, _origin(b, context))


@checked
def save_baseline(
  folder: UserPath,
  engine: Engine,
  data: Data,
  *,
  context: int | None = None,
  limit: int | None = None,
  repeats: int = REPEATS,
  settings: Settings | None = None,
) -> None:
  """Keeps all that `compare` needs of A, which is 4 bytes for each position and token id."""
  check_integer("repeats", repeats, 0)
  speeds.check_settings(settings or {})
  baselines.check_target(target := user_path(folder))
  context = _context(context, engine)
  corpus = _Corpus(engine, data, context, limit)
  arms = [(engine, settings or {})]
  timings = speeds.time_requests(arms, corpus.prompt, repeats)[0] if repeats else None
  steps = _with_progress(corpus.steps, "saving", corpus.total)
  size = 4 * engine.config.vocab_size * (corpus.total or 0)
  baselines.write(target, steps, _origin(engine, context), context, timings, size)


def _origin(engine: Engine, context: int) -> Origin:
  model = engine.model
  params = engine.weights.params
  layers = engine.weights.table.stored
  edits = [(x.overlay.ids, x.overlay.values) for x in layers if x.overlay]
  sizes = Sizes(
    weights=nbytes((params, model.parts)) + mapped_bytes(params),
    table=sum(layer.nbytes for layer in layers) + nbytes(edits),
    state=nbytes(eval_shape(initial_state, model, 1, context)),
  )
  return Origin(
    backend=engine.backend,
    arithmetic=engine.arithmetic,
    in_xla=bits.in_xla(engine),
    has_parts=not model.parts.are_stock,
    sizes=sizes,
  )


class _Corpus:
  """Its `steps` are A's observations, made as they are read. Its start is the `prompt` to time."""

  def __init__(self, engine: Engine, data: Any, context: int, limit: int | None) -> None:
    if data is None:
      raise FnxError("give the data to compare on: text, token ids, or a list of either")
    if limit is not None:
      check_integer("limit", limit, 1)
    is_listed = isinstance(data, Sized)
    is_one = isinstance(data, str) or (
      is_listed and any(map(_is_number, itertools.islice(data, 1)))
    )
    documents = [data] if is_one else data
    places = observations.places(engine, documents, context, limit)
    first: list[np.ndarray] = []
    while sum(map(len, first)) < speeds.PROMPT_TOKENS and (at := next(places, None)) is not None:
      first.append(at)
    if not first:
      raise FnxError("the corpus holds no tokens")
    self.prompt = np.concatenate(first)["token"][: speeds.PROMPT_TOKENS].tolist()
    observe = Observer(engine, context, "A")
    self.steps: Iterator[Observed] = map(observe, itertools.chain(first, places))
    self.total = None
    if is_listed and all(isinstance(x, Sized) and not isinstance(x, str) for x in documents):
      self.total = min(sum(map(len, documents)), limit or sys.maxsize)


def _is_number(item: Any) -> bool:
  return isinstance(item, numbers.Number) or getattr(item, "ndim", None) == 0


def _check_vocabulary(ids: int, b: Engine) -> None:
  if ids != b.config.vocab_size:
    raise FnxError(f"A has {ids} token ids and B has {b.config.vocab_size}; they must be the same")


def _context(given: int | None, *engines: Engine) -> int:
  longest = min(engine.config.context_limit for engine in engines)
  if given is None:
    return min(CONTEXT, longest)
  check_integer("context", given, 1, longest)
  return given


def _with_progress(steps: Iterable[Observed], label: str, total: int | None) -> Iterator[Observed]:
  with tqdm(desc=label, total=total, unit="token", delay=5, leave=False) as bar:
    for step in steps:
      yield step
      bar.update(len(step.rows))
