"""Stand-ins for `lm_head` that score only some ids, so that a draft reads less of it.

Their products give minus infinity for the other ids.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from fnx import ops
from fnx.config import Config
from fnx.errors import FnxError
from fnx.ops.weights import Weight
from fnx.storage.gguf_blocks import BlockQuantised, block_size
from fnx.storage.quantised import Quantised

CANDIDATES = 4096
_LEAST_ROWS = 16 * CANDIDATES  # with fewer, the second pass costs what the first has saved
_COARSE = "Q2_0"  # the fastest type to multiply. Its levels are -1, 0, 1 and 2.
_BLOCK, _BLOCK_BYTES = block_size(_COARSE)
_ROWS_AT_ONCE = 4096


@functools.partial(
  jax.tree_util.register_dataclass, data_fields=("ids", "listed"), meta_fields=("shape",)
)
@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary(Weight):
  """The same ids for every draft."""

  ids: Any
  listed: Any  # their rows
  shape: tuple[int, ...]

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, listed=self.listed.astype(dtype))

  @classmethod
  def of(cls, matrix: Any, ids: np.ndarray) -> Self:
    ids = np.unique(ids)
    if not len(ids) or ids.dtype.kind not in "iu" or ids[0] < 0 or ids[-1] >= matrix.shape[0]:
      raise FnxError(f"the draft vocabulary must hold token ids from 0 to {matrix.shape[0] - 1}")
    if isinstance(matrix, Quantised):  # decoded rows would be up to four times as much to read
      listed = matrix[ids]
    else:
      listed = _rows(matrix, ids, ops.find_backend("xla")).astype(matrix.dtype)
    return cls(jnp.asarray(ids, jnp.int32), listed, matrix.shape)

  def product(self, x: jax.Array, backend: ops.Backend) -> jax.Array:
    return _spread(self.ids[None], ops.matmul(x, self.listed, backend=backend), len(self))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TwoPasses(Weight):
  """A copy in 2 bits chooses each draft's candidates, and the matrix itself scores those."""

  coarse: Quantised
  matrix: Any

  shape = property(lambda self: self.matrix.shape)

  def astype(self, dtype: Any) -> Self:
    return dataclasses.replace(self, matrix=self.matrix.astype(dtype))

  @staticmethod
  def bytes_for(config: Config, devices: int) -> int:
    """Of the copy, or 0 if such a model gets none."""
    rows = config.vocab_size
    is_worth_it = rows >= _LEAST_ROWS and config.mtp_num_hidden_layers > 0
    is_possible = devices == 1 and not config.hidden_size % _BLOCK
    return is_worth_it * is_possible * rows * config.hidden_size // _BLOCK * _BLOCK_BYTES

  def stands_for(self, matrix: Any) -> bool:
    return [*map(id, jax.tree.leaves(self.matrix))] == [*map(id, jax.tree.leaves(matrix))]

  @classmethod
  def of(cls, matrix: Any, backend: ops.Backend) -> Self:
    size = matrix.shape[0]
    # What all rows share changes no ranking, and would only use up the four levels.
    sample = np.linspace(0, size - 1, _ROWS_AT_ONCE).astype(np.int32)
    mean = np.asarray(_rows(matrix, sample, backend)).mean(0, np.float64).astype(np.float32)
    starts = tqdm(range(0, size, _ROWS_AT_ONCE), "preparing drafts", delay=2, leave=False)
    ids = (np.minimum(start + np.arange(_ROWS_AT_ONCE), size - 1) for start in starts)
    blocks = np.concatenate([_in_two_bits(matrix, each, mean, backend) for each in ids])[:size]
    coarse = BlockQuantised(blocks, _COARSE, dtype=jnp.bfloat16)
    return cls(jax.device_put(coarse, may_alias=True), matrix)

  def product(self, x: jax.Array, backend: ops.Backend) -> jax.Array:
    ids = _best_of_each_class(ops.matmul(x, self.coarse, backend=backend))
    # Tied to the ids, or XLA hoists a float32 copy of the whole matrix out of the head's loop.
    matrix, ids = lax.optimization_barrier((self.matrix, ids))
    listed = jax.tree.map(lambda leaf: jnp.take(leaf, ids, 0, mode="clip"), matrix)
    logits = ops.expert_matmul(x, jnp.arange(len(x)), listed, backend=backend)
    return _spread(ids, logits, len(self))


def _spread(ids: jax.Array, logits: jax.Array, size: int) -> jax.Array:
  nothing = jnp.full((len(logits), size), -jnp.inf)
  return nothing.at[jnp.arange(len(logits))[:, None], ids].set(logits, unique_indices=True)


def _best_of_each_class(logits: jax.Array) -> jax.Array:
  """Of the ids with each remainder. That takes one pass, where the best of all take a sort."""
  padding = -logits.shape[1] % CANDIDATES
  padded = jnp.pad(logits, [(0, 0), (0, padding)], constant_values=-jnp.inf)
  turns = padded.reshape(len(logits), -1, CANDIDATES).argmax(1)
  return turns * CANDIDATES + jnp.arange(CANDIDATES)[None]


@functools.partial(jax.jit, static_argnums=2)
def _rows(matrix: Any, ids: jax.Array, backend: ops.Backend) -> jax.Array:
  return ops.embed(matrix, ids, backend=backend)


@functools.partial(jax.jit, static_argnums=3)
def _in_two_bits(matrix: Any, ids: jax.Array, mean: jax.Array, backend: ops.Backend) -> Any:
  """Those rows' blocks. A block's scale has the sign of its longer tail, which gets the level 2."""

  def quantise(row: jax.Array) -> tuple[jax.Array, jax.Array]:
    blocks = (row - mean).reshape(-1, _BLOCK)
    deviations = jnp.sqrt((blocks * blocks).sum(-1) / _BLOCK) + 1e-30
    scales = jnp.where((blocks * blocks * blocks).sum(-1) < 0, -deviations, deviations)
    levels = jnp.clip(jnp.round(blocks / scales[:, None]), -1, 2)
    return (levels + 1).astype(jnp.int32), scales

  codes, scales = ops.tokenwise(quantise, _rows(matrix, ids, backend)[None], backend=backend)
  fours = jnp.unstack(codes.reshape(len(ids), -1, _BLOCK // 4, 4), axis=3)
  packed = sum(code << 2 * i for i, code in enumerate(fours))
  halves = lax.bitcast_convert_type(scales[0].astype(jnp.float16), jnp.uint8)
  return jnp.concatenate([halves, jnp.asarray(packed, jnp.uint8)], 2).reshape(len(ids), -1)
