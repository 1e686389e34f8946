"""The compiled steps of training from scratch, and the state that they advance."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnx.errors import FnxError
from fnx.model import FlashNext, initial_params
from fnx.ple import Table, ngram_hashes
from fnx.ple.hashing import rows_read
from fnx.programs.program import jit
from fnx.train.losses import SHARES, Trainable, losses
from fnx.train.recipe import Recipe
from fnx.weights import Weights
from fnx.weights.formats.orbax_tree import dotted

Progress = dict[str, Any]  # "trainable" and "optimiser"


class Learner:
  # Each call pages in its scratch memory anew, which costs 40% of a step.
  stride = 10

  def __init__(self, recipe: Recipe) -> None:
    # Training uses the tokenizer's end-of-text id, whatever the given config says.
    self.config = dataclasses.replace(recipe.config, eos_token_id=0)
    self._model = FlashNext(self.config, exact=False)
    self._hashes = ngram_hashes(self.config)
    self._seed = recipe.seed
    peak = recipe.learning_rate
    warmup = recipe.steps // 30
    schedule = optax.warmup_cosine_decay_schedule(0, peak, warmup, recipe.steps, peak / 30)
    self._optimiser = optax.chain(
      optax.clip_by_global_norm(1.0),
      optax.adamw(schedule, b2=0.98, weight_decay=0.1, mask=_matrices),
    )
    self._losses = functools.partial(losses, self._model)
    self._compiled_losses = jit(self._losses, exact=False)
    self._compiled_steps = jit(self._steps, donate_argnums=0, exact=False)

  def begin(self) -> None:
    self.progress: Progress = jit(self._start, exact=False)()

  def saved(self) -> Progress:
    return self.progress

  def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
    def restore(path: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
      if (array := arrays[dotted(path)]).shape != wanted.shape:
        raise FnxError(f"{dotted(path)} has another shape than this model's")
      return jax.device_put(array, jax.devices()[0], may_alias=False)

    self.progress = jax.tree.map_with_path(restore, jax.eval_shape(self._start))

  def _start(self) -> Progress:
    key, *table_keys = jax.random.split(jax.random.key(self._seed), 1 + len(self._hashes))
    tables = [
      0.02 * jax.random.normal(table_key, hash_.table_shape)
      for table_key, hash_ in zip(table_keys, self._hashes, strict=True)
    ]
    trainable = {"params": initial_params(self._model, key), "tables": tables}
    return {"trainable": trainable, "optimiser": self._optimiser.init(trainable)}

  def advance(self, step: int, batches: np.ndarray) -> dict[str, float]:
    padded = np.resize(batches, (self.stride, *batches.shape[1:]))
    row_ids = self._row_ids(padded)
    self.progress, terms = self._compiled_steps(self.progress, padded, row_ids, len(batches))
    return {name: float(term) for name, term in terms.items()}

  def evaluate(self, windows: np.ndarray) -> dict[str, float]:
    _, terms = self._compiled_losses(self.progress["trainable"], windows, self._row_ids(windows))
    return {name: float(term) for name, term in terms.items()}

  def weights(self) -> Weights:
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), self.progress["trainable"])
    table = Table(self.config, [[rows] for rows in rounded["tables"]])
    return Weights(self.config, jax.device_put(rounded["params"]), table)

  def _steps(
    self, progress: Progress, batches: jax.Array, row_ids: jax.Array, count: jax.Array
  ) -> tuple[Progress, dict[str, jax.Array]]:
    def step(i: jax.Array, carry: tuple[Progress, Any]) -> tuple[Progress, Any]:
      trainable = carry[0]["trainable"]
      optimiser = carry[0]["optimiser"]
      gradients, terms = jax.grad(self._losses, has_aux=True)(trainable, batches[i], row_ids[i])
      updates, optimiser = self._optimiser.update(gradients, optimiser, trainable)
      return {"trainable": optax.apply_updates(trainable, updates), "optimiser": optimiser}, terms

    return jax.lax.fori_loop(0, count, step, (progress, dict.fromkeys(SHARES, jnp.float32(0))))

  def _row_ids(self, windows: np.ndarray) -> np.ndarray:
    return rows_read(self.config, self._hashes, windows[..., :-1]).astype(np.int32)


def _matrices(trainable: Trainable) -> Any:
  return jax.tree.map(lambda x: x.ndim > 1, trainable)
