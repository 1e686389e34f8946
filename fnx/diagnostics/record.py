"""Recording what each module of the model computes."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from fnx.diagnostics import stepping
from fnx.diagnostics.traces import IMAGE_INDICES, Recording, place
from fnx.engine import Engine
from fnx.errors import FnxError, check_integer
from fnx.images.prompts import Encoded, Pictures, Prompt
from fnx.memory.size_classes import SCORE_CHUNK, width_for
from fnx.model import (
  FlashNext,
  ImageTokens,
  Params,
  State,
  Trail,
  commit,
  initial_draft_state,
  initial_state,
  readings,
  taps,
)
from fnx.model.functions import run_head, run_trunk
from fnx.model.parts import matches
from fnx.model.step import Step
from fnx.ple.hashing import with_blank_history
from fnx.programs.program import jit
from fnx.validation.arguments import checked
from fnx.weights.tree import TRUNK, published_name, table_prefixes

# Block scores grow with the square of the length.
_LONGEST = 16_384

Activations = dict[str, jax.Array]
Patterns = tuple[str, ...] | None


@checked
def record_trace(
  engine: Engine,
  prompt: Prompt,
  *,
  chunk: int = SCORE_CHUNK,
  images: Pictures = None,
  names: str | Sequence[str] | None = None,
) -> Recording:
  """Arrays [T, ...] by module name. The draft head's have T - 1 rows: row i reads token i + 1.

  The vision tower's have a row for each patch of all the images, or for each of their tokens.
  `names` are patterns, as for taps. Only what they match is then kept, beside the tokens.
  """
  check_integer("chunk", chunk, 1)
  encoded = engine.validator.encode(prompt, images=images)
  tokens = encoded.tokens
  model = engine.model.unread
  table = engine.weights.table
  patterns = None if names is None else (names,) if isinstance(names, str) else tuple(names)
  scores = (f"layers.{i}.self_attn.indexer.scores" for i in range(len(model.config.layer_types)))
  if len(tokens) > _LONGEST and any(_is_wanted(patterns, name) for name in scores):
    raise FnxError(f"a trace of block scores holds at most {_LONGEST} tokens, not {len(tokens)}")
  width = width_for(len(tokens), chunk)
  rows = table.gather(with_blank_history(model.config, tokens))
  feed = engine.image_feed(encoded)
  found = _trace_images(feed.tower, encoded, patterns)
  row_ids = table.row_ids(tokens)
  for i, prefix in enumerate(table_prefixes(model.config)):
    found[prefix + "row_ids"] = row_ids[:, i]
    found[prefix.rstrip(".")] = rows[:, i]

  step = jit(functools.partial(_step, model, patterns), donate_argnums=1)
  states = initial_state(model, 1, len(tokens)), initial_draft_state(model, 1, len(tokens))
  rows = np.pad(rows, [(0, width), (0, 0), (0, 0)])
  pieces = collections.defaultdict(list)
  for start in tqdm(range(0, len(tokens), width), "tracing", unit="chunk", delay=5, leave=False):
    own = tokens[start : start + width + 1]
    window = stepping.pad(own, width + 1)[None], np.array([len(own)], np.int32)
    inputs = rows[None, start : start + width], feed.take(start, start + width, width)
    states, activations = step(engine.weights.params, states, *window, *inputs)
    for name, value in activations.items():
      pieces[name].append(np.asarray(value)[0].reshape(width, -1))
  for name, values in pieces.items():
    found[name] = np.concatenate(values)[: len(tokens) - name.startswith("mtp.")]
  if not encoded.images and patterns is None:
    del found[TRUNK + readings.POSITION_IDS]

  trace = Recording(tokens=tokens)
  trace.backend = engine.backend
  trace.arithmetic = engine.arithmetic
  trace |= {x: y for x, y in found.items() if x == IMAGE_INDICES or _is_wanted(patterns, x)}
  if unmet := [x for x in patterns or () if not any(matches(x, name) for name in trace)]:
    raise FnxError(f"no activation is named {unmet[0]}; docs/porting.md lists the names")
  return trace


def _is_wanted(patterns: Patterns, name: str) -> bool:
  return patterns is None or any(matches(pattern, name) for pattern in patterns)


def _trace_images(tower: Any, prompt: Encoded, patterns: Patterns) -> dict[str, np.ndarray]:
  pieces = collections.defaultdict(list)
  for placed in prompt.images:
    pieces[IMAGE_INDICES].append(np.arange(placed.start, placed.stop, dtype=np.int32))
    if any(_is_wanted(patterns, name) for name in tower.activation_names):
      for name, rows in tower.activations(placed.image).items():
        pieces[name].append(rows)
  return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def _step(
  model: FlashNext,
  patterns: Patterns,
  params: Params,
  states: tuple[State, State],
  window: jax.Array,
  count: jax.Array,
  rows: jax.Array,
  images: ImageTokens | None,
) -> tuple[tuple[State, State], Activations]:
  """`window` has one token more than the step feeds, for the draft head to look ahead to."""
  trunk, head = states
  tokens = window[:, :-1]
  real = jnp.minimum(count - jnp.arange(2), tokens.shape[1])  # for the trunk, and for the head
  found: Activations = {}

  def run(method: Any, name: str, state: State, step: Step, *args: Any) -> tuple[State, Trail]:
    of_head = method is run_head
    how: dict[str, Any] = {"noting": True, "of_head": of_head}
    (logits, trail), notes = taps.apply(model, params, method, state, step, *args, **how)
    found.update(_name_notes(notes), **{name: logits})
    for own in readings.names_in(notes, of_head):
      if _is_wanted(patterns, own):
        found[own if of_head else TRUNK + own] = readings.reading(model, step, notes, own)
    return commit(state, trail, tokens.shape[1]), trail

  step = Step.of(model.config, trunk, tokens, stepping.given_rows(rows), real[:1], images)
  trunk, trail = run(run_trunk, "lm_head", trunk, step)
  found[TRUNK + "embed_tokens"] = model.ops.embed(params["embed_tokens"]["weight"], tokens)
  if model.config.mtp_num_hidden_layers:
    step = Step.of(model.config.of_the_draft_head, head, window[:, 1:], counts=real[1:])
    head, _ = run(run_head, "mtp.lm_head", head, step, trail.streams[-1])
  return (trunk, head), {name: x for name, x in found.items() if _is_wanted(patterns, name)}


def _name_notes(notes: readings.Notes) -> Activations:
  found = {}
  for (*path, kind), (value, *_) in notes.items():
    name = published_name(tuple(path)) if path else ""
    if kind == "__call__" and place(name):
      found[name] = value[0] if isinstance(value, tuple) else value
    elif kind == "routing":
      found[f"{name}.gate.experts"] = jnp.sort(value[1])
  return found
