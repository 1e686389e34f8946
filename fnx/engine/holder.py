"""What an engine runs, and changing that while requests are under way."""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnx.config import Config
from fnx.engine.drafting import DraftingChoices
from fnx.engine.prefix_cache import PrefixCache
from fnx.engine.programs import Programs
from fnx.engine.validation import Validator
from fnx.errors import FnxError
from fnx.memory.size_classes import PREFIX_GRID
from fnx.model import STOCK, FlashNext, Parts
from fnx.ops import resolve_backend
from fnx.ple import Table
from fnx.ple.hashing import HASH_SETTINGS
from fnx.prefixes import files
from fnx.programs import monkeypatches
from fnx.system import forks
from fnx.validation.arguments import Natural, Positive, checked
from fnx.weights import Weights, replacing
from fnx.weights.tree import param_shapes


class Holder:
  """The base of `Engine`."""

  @checked
  def __init__(
    self,
    weights: Weights,
    *,
    prefix_budget: Natural = 0,
    prefix_grid: Positive = PREFIX_GRID,
    backend: str = "auto",
    parts: Parts | None = None,
  ) -> None:
    forks.check_jax_runs()
    self.prefixes = PrefixCache(prefix_budget, prefix_grid)
    chosen = resolve_backend(backend)
    self._run(FlashNext(weights.config, weights.dtype, True, chosen, parts or STOCK), weights)

  def _run(self, model: FlashNext, weights: Weights) -> None:
    """Later requests get new programs. Those under way finish as they began, and save no prefix."""
    if np.dtype(model.dtype) != weights.dtype:
      raise FnxError(f"the weights are {weights.dtype.name}; load them in the model's dtype")
    if model.config != weights.config:
      if param_shapes(model.config) != param_shapes(weights.config):
        raise FnxError("these weights do not have the shapes that the new config implies")
      _check_hash(weights.table, model.config)
      weights = dataclasses.replace(weights, config=model.config)
    model.parts.check_fit(model.config)
    earlier = getattr(self, "_programs", None)
    self._programs: Programs = Programs(model, weights, earlier)
    if earlier:
      earlier.is_retired = True
    self.validator = Validator(weights)
    self._drafting = DraftingChoices(self._programs.model, weights.mesh.size if weights.mesh else 1)
    self._code = monkeypatches.current()
    self._hold(model, weights)

  def _hold(self, model: FlashNext, weights: Weights) -> None:
    self._model = model
    self._weights = weights
    self.prefixes.clear()
    # Code cannot be compared, so states that parts have shaped hold only for this very engine.
    self._parts_mark = uuid.uuid4().hex if model.parts.changes_logits else ""

  @property
  def model(self) -> FlashNext:
    """This, `config` and `weights` may be assigned to, which drops the saved prefixes."""
    self._follow_patches()
    return self._model

  @model.setter
  @checked
  def model(self, model: FlashNext) -> None:
    self._run(model, self.weights)

  @property
  def config(self) -> Config:
    return self._model.config

  @config.setter
  @checked
  def config(self, config: Config) -> None:
    self._run(self._model.clone(config=config), self.weights)

  @property
  def weights(self) -> Weights:
    return self._weights

  @weights.setter
  @checked
  def weights(self, weights: Weights) -> None:
    self._run(self._model.clone(config=weights.config, dtype=weights.dtype), weights)

  def _numerics(self) -> files.Numerics:
    model = self._model
    changes = self._parts_mark + monkeypatches.fingerprint() + "inexact" * (not model.exact)
    changes += "another rule" * (not self._drafting.keeps_serial_tokens)  # its head may not rest
    text = files.numerics_digest(self.weights, self._programs.backend, changes)
    return lambda has_images: text + (self.validator.tower.digest if has_images else "")

  def _follow_patches(self) -> None:
    forks.check_jax_runs()
    monkeypatches.refuse_patches_that_kernels_would_miss()
    if self._code is not monkeypatches.current() or self._programs.watch.has_changed():
      self._run(self._model, self.weights)

  @checked
  def use_table(self, table: Table) -> None:
    """Later requests read `table`. Nothing is compiled again, and saved prefixes are dropped."""
    _check_hash(table, self.config)
    with self._programs.turn:
      self._weights = dataclasses.replace(self.weights, table=table)
      self._programs.table = table
      self.prefixes.clear()

  @checked
  def use_params(self, params: Mapping[str, Any]) -> None:
    """Requests that have not begun get these parameters, and saved prefixes are dropped.

    They are cast to the engine's dtype. Nothing is compiled again unless their form is new, as it
    is with the first adapter; a batch must then be made anew.
    """
    with self._programs.turn:
      cast, is_alike = replacing.fitted(params, self.weights)
      self._swap(self._model, dataclasses.replace(self.weights, params=cast), is_alike)

  @checked
  def use_parts(self, parts: Parts) -> None:
    """As `use_params`. Nothing is compiled again if only their parameters' values are new."""
    with self._programs.turn:
      is_alike = replacing.form_of(parts) == replacing.form_of(self._model.parts)
      self._swap(self._model.clone(parts=parts), self.weights, is_alike)

  def _swap(self, model: FlashNext, weights: Weights, is_alike: bool) -> None:
    """Arrays of a like form need no new programs."""
    if is_alike:
      self._programs.use(weights.params, model.parts)
      self._hold(model, weights)
    else:
      self._run(model, weights)


def _check_hash(table: Table, config: Config) -> None:
  if not all(getattr(table.config, name) == getattr(config, name) for name in HASH_SETTINGS):
    raise FnxError("this table belongs to a model with another hash or row width")
