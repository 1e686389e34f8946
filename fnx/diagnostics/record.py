"""Recording what each module of the model computes."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from fnx import ops
from fnx.diagnostics import stepping
from fnx.diagnostics.traces import IMAGE_INDICES, PIXELS, Recording, place
from fnx.engine import Engine
from fnx.errors import FnxError, check_integer
from fnx.images.prompts import Encoded, Pictures, Prompt
from fnx.memory.size_classes import SCORE_CHUNK, image_width_for, width_for
from fnx.model import (
  FlashNext,
  ImageTokens,
  Params,
  Patches,
  State,
  Trail,
  commit,
  initial_draft_state,
  initial_state,
  taps,
)
from fnx.model.functions import run_head, run_trunk
from fnx.model.step import Step
from fnx.ple.hashing import with_blank_history
from fnx.programs.program import jit
from fnx.validation.arguments import checked
from fnx.weights.tower import tower_name
from fnx.weights.tree import TRUNK, published_name, table_prefixes

# Block scores grow with the square of the length.
_LONGEST = 16_384
_POSITIONS = TRUNK + "position_ids"

Activations = dict[str, jax.Array]


@checked
def record_trace(
  engine: Engine, prompt: Prompt, *, chunk: int = SCORE_CHUNK, images: Pictures = None
) -> Recording:
  """Arrays [T, ...] by module name. The draft head's have T - 1 rows: row i reads token i + 1.

  The vision tower's have a row for each patch of all the images, or for each of their tokens.
  """
  check_integer("chunk", chunk, 1)
  encoded = engine.validator.encode(prompt, images=images)
  tokens = encoded.tokens
  model = engine.model
  table = engine.weights.table
  if len(tokens) > _LONGEST:
    raise FnxError(f"a trace holds at most {_LONGEST} tokens, not {len(tokens)}")
  config = model.config
  width = width_for(len(tokens), chunk)
  started = with_blank_history(config, tokens)
  rows = table.gather(started)
  trace = Recording(tokens=tokens)
  trace.backend = engine.backend
  trace.arithmetic = engine.arithmetic
  feed = engine.image_feed(encoded)
  if encoded.images:
    trace |= _trace_images(feed.tower, encoded)
  for i, prefix in enumerate(table_prefixes(config)):
    trace[prefix + "row_ids"] = table.hashes[i].row_ids(started)
    trace[prefix.rstrip(".")] = rows[:, i]

  step = jit(functools.partial(_step, model), donate_argnums=1)
  states = initial_state(model, 1, len(tokens)), initial_draft_state(model, 1, len(tokens))
  rows = np.pad(rows, [(0, width), (0, 0), (0, 0)])
  pieces = collections.defaultdict(list)
  for start in tqdm(range(0, len(tokens), width), "tracing", unit="chunk", delay=5, leave=False):
    own = tokens[start : start + width + 1]
    window = stepping.pad(own, width + 1)[None], np.array([len(own)], np.int32)
    inputs = rows[None, start : start + width], feed.take(start, start + width, width)
    states, found = step(engine.weights.params, states, *window, *inputs)
    for name, value in found.items():
      pieces[name].append(np.asarray(value)[0].reshape(width, -1))
  for name, values in pieces.items():
    trace[name] = np.concatenate(values)[: len(tokens) - name.startswith("mtp.")]
  if not encoded.images:
    del trace[_POSITIONS]
  return trace


def _trace_images(tower: Any, prompt: Encoded) -> dict[str, np.ndarray]:
  module = tower.module

  @jit
  def run(params: Params, patches: Patches) -> Activations:
    _, sown = module.apply({"params": params}, patches, capture_intermediates=True)
    notes = traverse_util.flatten_dict(sown["intermediates"])
    found = {tower_name(path[:-1]): values[0][0] for path, values in notes.items() if path[:-1]}
    return {PIXELS: patches.values} | {name: x for name, x in found.items() if place(name)}

  pieces = collections.defaultdict(list)
  for placed in prompt.images:
    count = placed.image.tokens
    pieces[IMAGE_INDICES].append(np.arange(placed.start, placed.stop, dtype=np.int32))
    for name, rows in jax.device_get(run(tower.params, tower.patches(placed.image))).items():
      pieces[name].append(rows[: len(rows) // image_width_for(count) * count])
  return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def _step(
  model: FlashNext,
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
    how: dict[str, Any] = {"noting": True, "of_head": method is run_head}
    (logits, trail), notes = taps.apply(model, params, method, state, step, *args, **how)
    found.update(_name_notes(model, notes, state.length), **{name: logits})
    return commit(state, trail, tokens.shape[1]), trail

  step = Step.of(model.config, trunk, tokens, stepping.given_rows(rows), real[:1], images)
  trunk, trail = run(run_trunk, "lm_head", trunk, step)
  found[_POSITIONS] = step.positions.indices[..., None] + step.positions.shifts
  found[TRUNK + "embed_tokens"] = model.ops.embed(params["embed_tokens"]["weight"], tokens)
  if model.config.mtp_num_hidden_layers:
    step = Step.of(model.config.of_the_draft_head, head, window[:, 1:], counts=real[1:])
    head, _ = run(run_head, "mtp.lm_head", head, step, trail.streams[-1])
  return (trunk, head), found


def _name_notes(
  model: FlashNext, notes: dict[tuple[str, ...], Any], length: jax.Array
) -> Activations:
  found = {}
  for (*path, kind), (value, *_) in notes.items():
    name = published_name(tuple(path)) if path else ""
    if kind == "__call__" and place(name):
      found[name] = value[0] if isinstance(value, tuple) else value
    elif kind == "routing":
      found[f"{name}.gate.experts"] = jnp.sort(value[1])
    elif kind == "selection":
      queries, pooled, blocks = value
      block = model.config.indexer_compress_ratio
      finished = (length[:, None, None] + jnp.arange(blocks.shape[1])[:, None] + 1) // block
      keys = ops.read_cache(pooled[0])
      scores = model.tokenwise(
        lambda query, keys=keys: ops.block_scores(query[None], keys)[0], queries
      )
      found[f"{name}.scores"] = jnp.where(jnp.arange(len(keys)) < finished, scores, -1)
      found[f"{name}.blocks"] = jnp.where(blocks < finished, blocks, -1)
  return found
