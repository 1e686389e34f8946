"""Reading rows of a matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnx.ops.backend import Choice
from fnx.ops.gradients import differentiable
from fnx.ops.matmul import matmul
from fnx.ops.weights import Adapted, Split, Weight, dense
from fnx.storage.quantised import Quantised


def embed(
  weight: Weight, ids: jax.Array, *, exact: bool = True, backend: Choice = "auto"
) -> jax.Array:
  """The float32 rows ids [...] of weight [N, D]. An id outside it gives NaN."""

  def own_rows(share: Any, first: jax.Array | int, ids: jax.Array, fill: float) -> jax.Array:
    # Tied to the ids, or XLA hoists a float32 copy of the whole matrix out of a caller's loop.
    share, ids = lax.optimization_barrier((share, ids))
    rows = jax.tree.map(lambda x: jnp.take(x, ids.ravel() - first, 0, mode="clip"), share)
    decode = differentiable("decode", backend, exact) if isinstance(rows, Quantised) else dense
    rows = decode(rows)
    rows = rows.reshape(*ids.shape, -1)
    is_own = (ids >= first) & (ids < first + share.shape[0])
    return jnp.where(is_own[..., None], rows.astype(jnp.float32), fill)

  if isinstance(weight, Adapted):
    change = matmul(embed(weight.up, ids), weight.down.T, exact=exact, backend=backend)
    return embed(weight.base, ids, exact=exact, backend=backend) + change
  if not isinstance(weight, Split):
    return own_rows(weight, 0, ids, jnp.nan)
  rows = weight.on_each_device(
    lambda share, first, axes, ids: lax.psum(own_rows(share, first, ids, 0), axes), ids
  )
  return jnp.where(((ids >= 0) & (ids < weight.shape[0]))[..., None], rows, jnp.nan)
