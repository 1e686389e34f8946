"""The compiled steps of fine-tuning one part of a frozen model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from fnx.errors import FnxError
from fnx.model import FlashNext
from fnx.ple.hashing import with_blank_history
from fnx.train.losses import losses
from fnx.train.recipe import Recipe
from fnx.train.touched_rows import TouchedRows
from fnx.weights import Weights
from fnx.weights.tree import on_host

PARTS = ("mtp", "ple")


class Tuner:
  """The part's parameters become float32. The rest stay as they were loaded, quantised or not."""

  def __init__(self, weights: Weights, only: str, recipe: Recipe) -> None:
    flat = traverse_util.flatten_dict(weights.params)
    self.tuned = {
      path: jnp.asarray(np.asarray(on_host(flat.pop(path)), np.float32))
      for path in list(flat)
      if only in path
    }
    if not self.tuned:
      raise FnxError(f"this model has no {'draft head' if only == 'mtp' else 'PLE layer'} to tune")
    self._frozen = flat
    self._table = weights.table
    self._only = only
    self.rows = [TouchedRows(weights.table, i) for i in range(len(weights.table.hashes))]
    # Float32 caches, since no gradient passes through the bfloat16 ones.
    self._model = FlashNext(weights.config, exact=False)
    peak = recipe.learning_rate
    warmup = recipe.steps // 30
    self._rate = optax.warmup_cosine_decay_schedule(
      0 if warmup else peak, peak, warmup, recipe.steps, peak / 30
    )
    self._optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(self._rate, b2=0.98))
    self._moments = self._optimiser.init(self.tuned)
    self._compiled_step = jax.jit(self._step)
    self._compiled_terms = jax.jit(self._terms)
    self.steps = 0

  def advance(self, windows: np.ndarray) -> dict[str, float]:
    ids, tables, places = self._gather(windows)
    self.tuned, self._moments, gradients, terms = self._compiled_step(
      self.tuned, self._moments, self._frozen, tables, windows, places
    )
    for layer, own, values, gradient in zip(self.rows, ids, tables, gradients, strict=False):
      layer.update(
        own, values[: len(own)], np.asarray(gradient)[: len(own)], float(self._rate(self.steps))
      )
    self.steps += 1
    return {name: float(term) for name, term in terms.items()}

  def evaluate(self, windows: np.ndarray) -> dict[str, float]:
    _, tables, places = self._gather(windows)
    _, terms = self._compiled_terms(self.tuned, tables, self._frozen, windows, places)
    return {name: float(term) for name, term in terms.items()}

  def saved(self) -> dict[str, Any]:
    arrays = jax.tree.leaves((self.tuned, self._moments))
    rows = {f"rows{i}": layer.saved() for i, layer in enumerate(self.rows) if self._only == "ple"}
    return {
      "arrays": {f"a{i}": x for i, x in enumerate(arrays)},
      **rows,
    }

  def restore(self, steps: int, arrays: Mapping[str, np.ndarray]) -> None:
    """`arrays` are those of `saved`, by their dotted names. If one is lacking, nothing changes."""
    current, structure = jax.tree.flatten((self.tuned, self._moments))
    leaves = [jnp.asarray(arrays[f"arrays.a{i}"]) for i in range(len(current))]
    layers = self.rows if self._only == "ple" else []
    rows = [{name: arrays[f"rows{i}.{name}"] for name in x.saved()} for i, x in enumerate(layers)]
    self.tuned, self._moments = jax.tree.unflatten(structure, leaves)
    self.steps = steps
    for layer, saved in zip(layers, rows, strict=True):
      layer.restore(saved)

  def _gather(self, windows: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Each layer's distinct ids, their rows padded to one count, and each token's among them."""
    config = self._table.config
    tokens = windows[:, :-1]
    ids = []
    tables = []
    places = np.empty((*tokens.shape, len(self.rows), config.ngram_heads), np.int32)
    for i, (hash_, layer) in enumerate(zip(self._table.hashes, self.rows, strict=True)):
      wanted = hash_.row_ids(with_blank_history(config, tokens))
      distinct, places[:, :, i] = np.unique(wanted, return_inverse=True)
      ids.append(distinct)
      tables.append(np.pad(layer.values(distinct), [(0, wanted.size - len(distinct)), (0, 0)]))
    return ids, tables, places

  def _terms(
    self, tuned: Any, tables: Any, frozen: Any, windows: jax.Array, places: jax.Array
  ) -> tuple[jax.Array, dict[str, jax.Array]]:
    trainable = {"params": traverse_util.unflatten_dict(frozen | tuned), "tables": tables}
    total, terms = losses(self._model, trainable, windows, places)
    if self._only == "ple":
      return terms["next_token"], {"next_token": terms["next_token"]}
    return total, {name: terms[name] for name in ("next_token", "draft")}

  def _step(self, tuned: Any, moments: Any, frozen: Any, tables: Any, *batch: jax.Array) -> Any:
    differentiate = jax.grad(self._terms, (0, 1), has_aux=True)
    (gradients, of_rows), terms = differentiate(tuned, tables, frozen, *batch)
    updates, moments = self._optimiser.update(gradients, moments, tuned)
    return (
      optax.apply_updates(tuned, updates),
      moments,
      of_rows if self._only == "ple" else [],
      terms,
    )
