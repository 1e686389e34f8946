"""A whole function: its operands, its program and its results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnx.translation import kinds
from fnx.translation.instructions import FIRST_OPERAND, Program
from fnx.translation.primitives import Translator
from fnx.translation.views import Cells, Strided


@dataclasses.dataclass(frozen=True)
class Translated:
  program: Program
  constants: np.ndarray  # as 32-bit words
  operands: list[Any]  # of 32 bits, or in bfloat16, which a back end widens
  mapped_count: int  # these first operands have a row for each token, and the rest are shared
  results: list[jax.ShapeDtypeStruct]  # as the kernels write them
  wanted: Any  # one token's, as the function returns them

  def finished(self, results: Sequence[jax.Array]) -> Any:
    shapes, structure = jax.tree.flatten(self.wanted)
    dtypes = (shape.dtype for shape in shapes)
    return jax.tree.unflatten(structure, list(map(kinds.of_cells, results, dtypes)))


def translate(fn: Callable[..., Any], *args: Any) -> Translated:
  """For mapping `fn` over the first axis of `args`. It may raise `Untranslatable`."""
  arrays = jax.tree.leaves(args)
  one_token = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
  traced, wanted = jax.make_jaxpr(fn, return_shape=True)(*one_token)
  shapes = jax.tree.leaves(wanted)
  variables = [*traced.jaxpr.invars, *traced.jaxpr.constvars]
  avals = [*(variable.aval for variable in variables), *shapes]
  for aval in avals:
    kinds.check(aval.dtype, "an array")
  buffers = [Strided.whole(Cells(x.size, FIRST_OPERAND + i), x.shape) for i, x in enumerate(avals)]
  translator = Translator()
  outputs = translator.run(
    traced.jaxpr, buffers[len(arrays) : len(variables)], buffers[: len(arrays)]
  )
  for output, buffer in zip(outputs, buffers[len(variables) :], strict=True):
    translator.writer.write(output, buffer)
  operands = [*arrays, *traced.consts]
  return Translated(
    program=translator.writer.program,
    constants=translator.writer.constants,
    operands=[x if x.dtype == jnp.bfloat16 else x.astype(_in_32_bits(x.dtype)) for x in operands],
    mapped_count=len(arrays),
    results=[
      jax.ShapeDtypeStruct((len(arrays[0]), *x.shape), _in_32_bits(x.dtype)) for x in shapes
    ],
    wanted=wanted,
  )


def _in_32_bits(dtype: Any) -> Any:
  return np.int32 if dtype == np.bool_ else kinds.held_as(dtype)
