"""Recording what each module of the model computes."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from fnx import ops
from fnx.diagnostics import stepping
from fnx.diagnostics.traces import place
from fnx.engine import Engine
from fnx.engine.chunks import SCORE_CHUNK, padded
from fnx.engine.validation import Prompt
from fnx.errors import FnxError, check_integer
from fnx.memory.size_classes import width_for
from fnx.model import FlashNext, Params, State, commit, initial_draft_state, initial_state
from fnx.ple.hashing import with_blank_history
from fnx.validation.arguments import checked
from fnx.weights.tree import TRUNK, published_name, table_prefixes

# Block scores grow with the square of the length.
_LONGEST = 16_384

Activations = dict[str, jax.Array]


@checked
def record_trace(
  engine: Engine, prompt: Prompt, *, chunk: int = SCORE_CHUNK
) -> dict[str, np.ndarray]:
  """Arrays [T, ...] by module name. The draft head's have T - 1 rows: row i reads token i + 1."""
  check_integer("chunk", chunk, 1)
  tokens = engine.encode(prompt)
  model = stepping.current_model(engine)
  table = engine.weights.table
  if len(tokens) > _LONGEST:
    raise FnxError(f"a trace holds at most {_LONGEST} tokens, not {len(tokens)}")
  config = model.config
  width = width_for(len(tokens), chunk)
  started = with_blank_history(config, tokens)
  rows = table.gather(started)
  trace = {"tokens": tokens}
  for i, prefix in enumerate(table_prefixes(config)):
    trace[prefix + "row_ids"] = table.hashes[i].row_ids(started)
    trace[prefix.rstrip(".")] = rows[:, i]

  step = jax.jit(functools.partial(_step, model), donate_argnums=1)
  states = initial_state(model, 1, len(tokens)), initial_draft_state(model, 1, len(tokens))
  rows = np.pad(rows, [(0, width), (0, 0), (0, 0)])
  pieces = collections.defaultdict(list)
  for start in tqdm(range(0, len(tokens), width), "tracing", unit="chunk", delay=5, leave=False):
    window = padded(tokens[start : start + width + 1], width + 1)
    states, found = step(engine.weights.params, states, *window, rows[None, start : start + width])
    for name, value in found.items():
      pieces[name].append(np.asarray(value)[0].reshape(width, -1))
  for name, values in pieces.items():
    trace[name] = np.concatenate(values)[: len(tokens) - name.startswith("mtp.")]
  return trace


def _step(
  model: FlashNext,
  params: Params,
  states: tuple[State, State],
  window: jax.Array,
  count: jax.Array,
  rows: jax.Array,
) -> tuple[tuple[State, State], Activations]:
  """`window` has one token more than the step feeds, for the draft head to look ahead to."""
  trunk, head = states
  tokens = window[:, :-1]
  real = jnp.minimum(count - jnp.arange(2), tokens.shape[1])  # for the trunk, and for the head
  found: Activations = {}

  def run(state: State, logits_name: str, count: jax.Array, *args: Any, **options: Any) -> Any:
    logits, trail, notes = stepping.apply(
      model, params, state, *args, counts=count, capture_intermediates=True, **options
    )
    found.update(_name_notes(model, notes, state.length), **{logits_name: logits})
    return commit(state, trail, tokens.shape[1]), trail

  trunk, trail = run(trunk, "lm_head", real[:1], tokens, stepping.given_rows(rows))
  found[TRUNK + "embed_tokens"] = ops.embed(params["embed_tokens"]["weight"], tokens, **model.form)
  if model.config.mtp_num_hidden_layers:
    inputs = trail.streams[-1], window[:, 1:]
    head, _ = run(head, "mtp.lm_head", real[1:], *inputs, method=FlashNext.draft)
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
      scores = ops.tokenwise(
        lambda query, keys=keys: ops.block_scores(query[None], keys)[0], queries
      )
      found[f"{name}.scores"] = jnp.where(jnp.arange(len(keys)) < finished, scores, -1)
      found[f"{name}.blocks"] = jnp.where(blocks < finished, blocks, -1)
  return found
