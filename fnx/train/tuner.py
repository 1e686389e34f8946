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
from fnx.programs.program import jit
from fnx.train.logprobs import token_logprobs
from fnx.train.loop import from_numbered, numbered
from fnx.train.losses import gather_from, losses
from fnx.train.recipe import Recipe
from fnx.train.touched_rows import TouchedRows
from fnx.weights import Adapter, Weights
from fnx.weights.tree import on_host


class Tuner:
  """What is tuned becomes float32. The rest stays as it was loaded: quantised, or in its files."""

  stride = 1

  def __init__(self, weights: Weights, only: str | Adapter, recipe: Recipe) -> None:
    flat = traverse_util.flatten_dict(weights.params)
    self.tuned: Any = only
    if not isinstance(only, Adapter):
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
    self._model = FlashNext(weights.config, weights.dtype)
    peak = recipe.learning_rate
    warmup = recipe.steps // 30
    self._rate = optax.warmup_cosine_decay_schedule(
      0 if warmup else peak, peak, warmup, recipe.steps, peak / 30
    )
    self._optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(self._rate, b2=0.98))
    self._compiled_step = jit(self._step)
    self._compiled_terms = jit(self._terms)

  def begin(self) -> None:
    self._moments = self._optimiser.init(self.tuned)

  def advance(self, step: int, batches: np.ndarray) -> dict[str, float]:
    (windows,) = batches
    ids, tables, places = self._gather(windows)
    self.tuned, self._moments, gradients, terms = self._compiled_step(
      self.tuned, self._moments, self._frozen, tables, windows, places
    )
    rate = float(self._rate(step))
    for layer, own, values, gradient in zip(self.rows, ids, tables, gradients, strict=False):
      layer.update(own, values[: len(own)], np.asarray(gradient)[: len(own)], rate)
    return {name: float(term) for name, term in terms.items()}

  def evaluate(self, windows: np.ndarray) -> dict[str, float]:
    _, tables, places = self._gather(windows)
    _, terms = self._compiled_terms(self.tuned, tables, self._frozen, windows, places)
    return {name: float(term) for name, term in terms.items()}

  def saved(self) -> dict[str, Any]:
    rows = {f"rows{i}": layer.saved() for i, layer in enumerate(self.rows) if self._only == "ple"}
    return {"arrays": numbered((self.tuned, self._moments)), **rows}

  def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
    """`arrays` are those of `saved`, by their dotted names. If one is lacking, nothing changes."""
    moments = jax.eval_shape(self._optimiser.init, self.tuned)
    restored = from_numbered((self.tuned, moments), arrays, "arrays.")
    layers = self.rows if self._only == "ple" else []
    rows = [{name: arrays[f"rows{i}.{name}"] for name in x.saved()} for i, x in enumerate(layers)]
    self.tuned, self._moments = restored
    for layer, saved in zip(layers, rows, strict=True):
      layer.restore(saved)

  def _gather(self, windows: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Each layer's distinct ids, their rows padded to one count, and each token's among them."""
    read = self._table.row_ids(windows[:, :-1])
    ids = []
    tables = []
    places = np.empty(read.shape, np.int32)
    for i, layer in enumerate(self.rows):
      wanted = read[:, :, i]
      distinct, places[:, :, i] = np.unique(wanted, return_inverse=True)
      ids.append(distinct)
      tables.append(np.pad(layer.values(distinct), [(0, wanted.size - len(distinct)), (0, 0)]))
    return ids, tables, places

  def _terms(
    self, tuned: Any, tables: Any, frozen: Any, windows: jax.Array, places: jax.Array
  ) -> tuple[jax.Array, dict[str, jax.Array]]:
    if isinstance(tuned, Adapter):
      params = tuned.apply(traverse_util.unflatten_dict(frozen))
    else:
      params = traverse_util.unflatten_dict(frozen | tuned)
    if self._only == "mtp":
      total, terms = losses(self._model, {"params": params, "tables": tables}, windows, places)
      return total, {name: terms[name] for name in ("next_token", "draft")}
    loss = -token_logprobs(self._model, params, windows, gather_from(tables, places)).mean()
    return loss, {"next_token": loss}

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
