"""A LoRA adapter: low-rank changes to some of a model's matrices."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import traverse_util

from fnx.config import Config
from fnx.errors import FnxError, check_integer, check_number
from fnx.model import Params
from fnx.ops import Adapted, tokenwise
from fnx.storage.lazy import Lazy, Tensor
from fnx.storage.paths import user_path
from fnx.validation.arguments import checked
from fnx.weights import hub, sources
from fnx.weights.formats.matrices import Matrix
from fnx.weights.formats.peft import names, reading, writing
from fnx.weights.formats.peft.experts import Pair
from fnx.weights.tree import TreePath, param_shapes, published_name

MIXERS = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj")
RANK = 8
_MOST_RANK = 4096


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adapter:
  """A LoRA adapter.

  A pytree whose leaves are the factors, so `jax.grad` and optax take it as it is.
  """

  # By module: `down` [rank, in] and `up` [out, rank]. A stack has such a pair for each expert.
  factors: dict[str, dict[str, Any]]
  scales: tuple[tuple[str, float], ...]  # by module, in the order of their names: alpha / rank

  @classmethod
  @checked
  def new(
    cls,
    config: Config,
    targets: Sequence[str] = MIXERS,
    *,
    rank: int = RANK,
    alpha: float | None = None,
    seed: int = 0,
  ) -> Self:
    """One that changes nothing yet. A target is the end of modules' names, such as "q_proj".

    Routed experts are "experts.gate_up_proj" and "experts.down_proj". `alpha` defaults to 2 * rank.
    """
    check_integer("rank", rank, 1, _MOST_RANK)
    check_integer("seed", seed, 0)
    alpha = 2 * rank if alpha is None else alpha
    check_number("alpha", alpha, 1e-9)
    generator = np.random.default_rng(seed)
    factors = {}
    for name, (*stack, outputs, inputs) in _chosen(config, targets).items():
      bound = 1 / math.sqrt(inputs)
      down = generator.uniform(-bound, bound, (*stack, rank, inputs)).astype(np.float32)
      factors[name] = {"down": down, "up": np.zeros((*stack, outputs, rank), np.float32)}
    return cls(jax.device_put(factors), tuple((name, alpha / rank) for name in sorted(factors)))

  @classmethod
  @checked
  def load(cls, source: str | os.PathLike[str], config: Config) -> "Adapter":
    """From PEFT's format, in a folder or by a Hugging Face id, to apply or to train further."""
    adapter, changes = open_adapter(source, config)
    if others := [*map(published_name, changes.replaced), *changes.of_the_tower]:
      raise FnxError(
        f"{source} also changes {others[0]}, which an Adapter cannot hold;"
        " give it to fnx.load as `adapter`"
      )
    return jax.device_put(adapter)

  def __repr__(self) -> str:
    size = sum(factor.size for factor in jax.tree.leaves(self))
    return f"Adapter({len(self.factors)} matrices, {size:,} weights)"

  def apply(self, params: Params) -> Params:
    """`params` with these changes on top. The base matrices are shared, in whatever form."""
    flat = traverse_util.flatten_dict(params)
    for name, scale in self.scales:
      down = self.factors[name]["down"]
      up = self.factors[name]["up"]
      base = flat.get(path := names.path_of(name))
      if base is None or base.shape != (*up.shape[:-1], down.shape[-1]):
        raise FnxError(f"the adapter's {name} does not fit this model")
      flat[path] = Adapted(base, down, _scaled(up, scale))
    return traverse_util.unflatten_dict(flat)

  def save(self, folder: str | os.PathLike[str], *, base_model: str | None = None) -> None:
    """Writes PEFT's format. `base_model` is recorded, for PEFT's own loaders."""
    writing.write(user_path(folder), jax.device_get(self.factors), dict(self.scales), base_model)


jax.tree_util.register_dataclass(Adapter, ("factors",), ("scales",))


@functools.partial(jax.jit, static_argnums=1)
def _scaled(up: jax.Array, scale: float) -> jax.Array:
  whole = up.astype(np.float32).reshape(1, 1, -1)
  return tokenwise(lambda up: up * np.float32(scale), whole, backend="auto").reshape(up.shape)


def open_adapter(source: sources.Source, config: Config) -> tuple[Adapter, reading.Changes]:
  """From a folder or a Hugging Face id. The changes also hold what is no part of an `Adapter`."""
  if sources.is_hub_id(source):
    with hub.visiting(str(source)) as (root, _):
      changes = reading.read(root, config)
  else:
    changes = reading.read(user_path(source or ""), config)
  factors = {name: {"down": pair.down, "up": pair.up} for name, pair in changes.pairs.items()}
  scales = tuple((name, changes.pairs[name].scale) for name in sorted(factors))
  return Adapter(factors, scales), changes


def merged_tower(
  tensors: Mapping[str, Tensor], changes: Mapping[str, Pair | Tensor]
) -> dict[str, Tensor]:
  """The tower is never trained here, so its changes need not stay apart."""

  def changed(name: str, change: Pair | Tensor) -> Tensor:
    if name in tensors and not isinstance(change, Pair) and change.shape == tensors[name].shape:
      return change
    shape = tensors[name].shape if name in tensors else ()
    if not (shape and isinstance(change, Pair) and change.fits((shape[0], math.prod(shape[1:])))):
      raise FnxError(f"the adapter's change to {name} does not fit this model's vision tower")
    matrix = Matrix.of(tensors[name], shape[0], math.prod(shape[1:]))
    read = _merged(matrix, change.scale, change.down, change.up, _in_order).read
    return Lazy(shape, np.float32, lambda *span: np.reshape(read(*span), (-1, *shape[1:])))

  return {**tensors, **{name: changed(name, change) for name, change in changes.items()}}


def merged(
  adapter: Adapter, matrices: Mapping[TreePath, Matrix], dtype: Any
) -> dict[TreePath, Matrix]:
  """The sums are rounded to `dtype`."""
  changed = dict(matrices)
  for name, scale in adapter.scales:
    path = names.path_of(name)
    changed[path] = _merged(matrices[path], scale, **adapter.factors[name]).map(
      lambda sums: sums.astype(dtype, copy=False)
    )
  return changed


def _in_order(up: np.ndarray, down: np.ndarray) -> np.ndarray:
  """A product with the same bits on every machine, which BLAS's faster one has not."""
  return functools.reduce(np.add, map(np.outer, up.T, down))


def _merged(
  base: Matrix, scale: float, down: np.ndarray, up: np.ndarray, multiply: Any = np.matmul
) -> Matrix:
  outputs, rank = up.shape[-2:]
  downs = down.reshape(-1, rank, base.columns)
  ups = up.reshape(-1, rank) * np.float32(scale)

  def read(first: int, stop: int) -> np.ndarray:
    values = np.array(base.read(first, stop), np.float32)
    for expert in range(first // outputs, -(-stop // outputs)):
      low = max(first, expert * outputs)
      high = min(stop, (expert + 1) * outputs)
      values[low - first : high - first] += multiply(ups[low:high], downs[expert])
    return values

  return Matrix(base.rows, base.columns, read)


def _chosen(config: Config, targets: Sequence[str]) -> dict[str, tuple[int, ...]]:
  shapes = param_shapes(config)
  # The indexer only chooses, so no gradient of a log-probability reaches it.
  modules = {name: shapes[x] for name, x in names.modules(config).items() if "indexer" not in x}

  def is_named(name: str, target: str) -> bool:
    is_unasked_stack = ".experts." in name and "experts." not in target
    return f".{name}".endswith(f".{target}") and not is_unasked_stack

  unknown = [target for target in targets if not any(is_named(x, target) for x in modules)]
  # A model may lack one kind of mixer, and the default targets should still serve.
  if not targets or (unknown and tuple(targets) != MIXERS):
    ends = {name.split(".", 3)[-1] if name.startswith("layers.") else name for name in modules}
    fault = f"no matrix is named {unknown[0]!r}" if unknown else "the adapter needs a target"
    raise FnxError(f"{fault}; this model has {', '.join(sorted(ends))}")
  return {name: x for name, x in modules.items() if any(is_named(name, t) for t in targets)}
