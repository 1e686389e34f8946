"""Any arithmetic that reads one token."""

from collections.abc import Callable
from typing import Any

import jax

from fnx.ops.backend import Choice, find_backend


def tokenwise(
  fn: Callable[..., Any], *args: Any, exact: bool = True, backend: Choice = "xla"
) -> Any:
  """Maps `fn`, written for one token, over the leading [B, T] of `args`.

  With `exact`, a token's result has the same bits at any B and T. Without it this is `vmap`.
  The kernels run `fn` if they have instructions for all that it does. Otherwise XLA loops over it.
  """
  batch, tokens = jax.tree.leaves(args)[0].shape[:2]
  flat = jax.tree.map(lambda x: x.reshape(batch * tokens, *x.shape[2:]), args)
  mapped = find_backend(backend, exact).map_tokens(fn, *flat)
  return jax.tree.map(lambda y: y.reshape(batch, tokens, *y.shape[1:]), mapped)
