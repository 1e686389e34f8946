"""Activations that are no module's output, and so can be read but not patched."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from fnx import ops
from fnx.model.basics import Module
from fnx.model.step import Step

Notes = dict[tuple[str, ...], Any]  # what the modules have sown, by their paths
POSITION_IDS = "position_ids"
NO_EXPERT = -1


def name_of(*path: str) -> str:
  return re.sub(r"\blayers_", "layers.", ".".join(path))


def routed_experts(notes: Notes) -> jax.Array | None:
  """[B, T, layers, K], padded where a router takes fewer. None if a layer skipped some tokens."""
  count = sum(path[-1] == "routing" for path in notes)
  layers = [notes[f"layers_{i}", "mlp", "routing"][0][1] for i in range(count)]
  if len({experts.shape[1] for experts in layers}) > 1:
    return None
  most = max(experts.shape[2] for experts in layers)

  def padded(experts: jax.Array) -> jax.Array:
    widths = [(0, 0), (0, 0), (0, most - experts.shape[2])]
    return jnp.pad(experts, widths, constant_values=NO_EXPERT)

  return jnp.stack(list(map(padded, layers)), axis=2)


def names_in(notes: Notes, of_head: bool) -> list[str]:
  """All that `reading` can give."""
  indexers = [name_of(*path[:-1]) for path in notes if path[-1] == "selection"]
  names = [f"{indexer}.{kind}" for indexer in indexers for kind in ("scores", "blocks")]
  return names if of_head else [*names, POSITION_IDS]


def reading(model: Module, step: Step, notes: Notes, name: str) -> jax.Array:
  """[B, T, ...]. Blocks that a token does not see whole have -1."""
  positions = step.positions
  if name == POSITION_IDS:
    return positions.indices[..., None] + positions.shifts
  indexer, _, kind = name.rpartition(".")
  path = indexer.replace("layers.", "layers_").split(".")
  queries, pooled, blocks = notes[*path, "selection"][0]
  finished = (positions.indices[..., None] + 1) // model.config.indexer_compress_ratio
  if kind == "blocks":
    return jnp.where(blocks < finished, blocks, -1)

  def of_row(queries: jax.Array, keys: jax.Array) -> jax.Array:
    return model.tokenwise(lambda query: ops.block_scores(query[None], keys)[0], queries[None])[0]

  scores = jnp.stack(list(map(of_row, queries, ops.read_cache(pooled))))
  return jnp.where(jnp.arange(pooled.shape[1])[None, None] < finished, scores, -1)
