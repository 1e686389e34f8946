"""A routed product with experts that lie on the host, through `kernels/cuda/expert_cache.h`."""

from typing import Any

import jax
import numpy as np

from fnx.ops.cuda import products
from fnx.ops.cuda.expert_cache import plane_bytes
from fnx.ops.cuda.launches import THREADS, Output, launch, pieces
from fnx.ops.cuda.library import Library
from fnx.ops.weights import as_weight

_FETCHING_BLOCKS = 64  # they keep a megabyte of reads on the bus
_FETCHED_AT_ONCE = 64 * THREADS  # bytes, by a block


def routed(library: Library, x: jax.Array, ids: jax.Array, stack: Any, is_last: bool) -> jax.Array:
  """An expert has several stacks. Its hit or miss is counted in the one that `is_last`."""
  experts = len(stack)
  most_misses = min(ids.size, experts)
  found, places, missed = launch(
    library,
    "LookUp",
    1,
    number=stack.files_number,
    ids=ids,
    x=x,
    found=Output((library.layouts["Found"].size,), np.uint8),
    places=Output((experts,), np.int32),
    missed=Output((most_misses,), np.int32),
    stack=stack.index,
    rows=ids.size,
    experts=experts,
  )
  sizes = plane_bytes(stack.stored)
  blocks = min(pieces(max(sizes), _FETCHED_AT_ONCE), _FETCHING_BLOCKS)
  spare = [Output((most_misses, size), np.uint8) if size else None for size in sizes]
  where = {"found": found, "places": places, "missed": missed}
  fetched = iter(
    launch(library, "Fetch", blocks, **where, spare=spare, expert_bytes=sizes, blocks=blocks)
  )
  planes = [next(fetched) if size else None for size in sizes]
  product = products.routed(
    library, x, ids, _Fetched(stack, planes), {"places": places, "slots": found}
  )
  passed = Output(product.shape, starts_as=product)
  counted = {"expert_bytes": sum(sizes), "counts_experts": is_last}
  return launch(library, "Release", 1, found=found, product=passed, **counted)[0]


class _Fetched:
  """To a product, the spare stack stands for all of a mapped one."""

  def __init__(self, stack: Any, planes: list[Any]) -> None:
    no_rows = as_weight(stack.stored.empty).astype(stack.dtype)
    self.shape = stack.shape
    self.in_stored_order = no_rows.in_stored_order
    self._for_kernels = planes, no_rows.for_kernels()[1]._replace(shape=stack.shape)

  def for_kernels(self) -> Any:
    return self._for_kernels
