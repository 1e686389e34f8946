"""Turns a function that is written for one token in JAX into instructions for the kernels.

XLA would compile a loop for each use of the function. That takes most of a deep model's compile
time, runs on one thread of a CPU, and makes a GPU wait for the host at every token.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fnx.ops.instructions import (
  CONSTANTS,
  ELEMENTWISE,
  FIRST_OPERAND,
  SCRATCH,
  Instruction,
  Memory,
  Program,
  View,
)

_MIRRORED = {"gt": "lt", "ge": "le"}
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class Untranslatable(Exception):
  """The function does something that the kernels have no instruction for."""


@dataclasses.dataclass(eq=False)
class _Memory:
  size: int
  buffer: int = SCRATCH
  start: int = 0


@dataclasses.dataclass(frozen=True)
class _View:
  """An array of rank 2 at most. Truth values are held as the floats 0 and 1."""

  memory: _Memory
  shape: tuple[int, ...]
  strides: tuple[int, ...]
  offset: int = 0

  @classmethod
  def whole(cls, memory: _Memory, shape: Sequence[int]) -> "_View":
    return cls(memory, tuple(shape), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

  @property
  def is_contiguous(self) -> bool:
    packed = _View.whole(self.memory, self.shape).strides
    return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, packed, strict=True))

  def cut(self, axis: int, start: int, size: int) -> "_View":
    shape = *self.shape[:axis], size, *self.shape[axis + 1 :]
    return _View(self.memory, shape, self.strides, self.offset + start * self.strides[axis])

  def frozen(self, numbers: dict[_Memory, int]) -> View:
    steps = (0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True))
    row_stride, column_stride = (0, 0, *steps)[-2:]
    if len(self.shape) > 2 or column_stride > 1:
      raise Untranslatable
    number = numbers.setdefault(self.memory, len(numbers))
    return View(number, self.offset, row_stride, column_stride)


@dataclasses.dataclass(frozen=True)
class _Instruction:
  op: str
  shape: tuple[int, ...]  # that it loops over
  views: tuple[_View, ...]  # the output, and then the inputs
  kept: int = 0

  def frozen(self, numbers: dict[_Memory, int]) -> Instruction:
    rows, columns = (1, 1, *self.shape)[-2:]
    views = tuple(view.frozen(numbers) for view in self.views)
    return Instruction(self.op, rows, columns, self.kept, views)


@dataclasses.dataclass(frozen=True)
class Translated:
  program: Program
  constants: np.ndarray
  operands: list[Any]  # float32, int32 or bfloat16, which is widened as it is read
  mapped_count: int  # these first operands have a row for each token, and the rest are shared
  results: list[jax.ShapeDtypeStruct]
  structure: Any  # of the results


def translate(fn: Callable[..., Any], *args: Any) -> Translated:
  """For mapping `fn` over the first axis of `args`. It may raise `Untranslatable`."""
  arrays = jax.tree.leaves(args)
  one_token = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
  traced, results = jax.make_jaxpr(fn, return_shape=True)(*one_token)
  operands = [*arrays, *traced.consts]
  shapes, structure = jax.tree.flatten(results)
  if any(shape.dtype == jnp.bfloat16 for shape in shapes):
    raise Untranslatable
  translator = _Translator()
  variables = [*traced.jaxpr.invars, *traced.jaxpr.constvars]
  views = [translator.operand(i, variable.aval) for i, variable in enumerate(variables)]
  outputs = translator.run(traced.jaxpr, views[len(arrays) :], views[: len(arrays)])
  for i, (view, shape) in enumerate(zip(outputs, shapes, strict=True)):
    translator.write(view, translator.operand(len(operands) + i, shape))
  return Translated(
    program=translator.program(),
    constants=np.array(translator.constants, np.float32),
    operands=operands,
    mapped_count=len(arrays),
    results=[jax.ShapeDtypeStruct((len(arrays[0]), *x.shape), x.dtype) for x in shapes],
    structure=structure,
  )


class _Translator:
  def __init__(self) -> None:
    self.instructions: list[_Instruction] = []
    self.constants = [0.0]  # an attribute cannot be empty

  def operand(self, number: int, array: Any) -> _View:
    if array.dtype not in (np.float32, np.int32, jnp.bfloat16) or not array.size:
      raise Untranslatable
    return _View.whole(_Memory(array.size, FIRST_OPERAND + number), array.shape)

  def run(self, jaxpr: Any, constants: list[_View], arguments: list[_View]) -> list[_View]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def view(atom: Any) -> _View:
      return self._constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
      outputs = self._translate(equation, list(map(view, equation.invars)))
      known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(view, jaxpr.outvars))

  def write(self, view: _View, output: _View) -> None:
    """A result that fills its own scratch is computed in the output's place instead."""
    memory = view.memory
    if memory.buffer == SCRATCH and view.is_contiguous and memory.size == output.memory.size:
      memory.buffer = output.memory.buffer
    else:
      self._emit("copy", output, view)

  def program(self) -> Program:
    numbers: dict[_Memory, int] = {}
    instructions = tuple(step.frozen(numbers) for step in self.instructions)
    return Program(instructions, tuple(Memory(x.size, x.buffer, x.start) for x in numbers))

  def _translate(self, equation: Any, inputs: list[_View]) -> list[_View]:
    name = equation.primitive.name
    params = equation.params
    dtypes = [atom.aval.dtype for atom in equation.invars]
    shape = equation.outvars[0].aval.shape
    dtype = equation.outvars[0].aval.dtype
    if name in _CALLS:
      inner = params[_CALLS[name]]
      return self.run(inner.jaxpr, list(map(self._constant, inner.consts)), inputs)
    if moved := self._moved(name, params, inputs, equation.outvars):
      return moved
    if name == "convert_element_type" and dtype == np.float32:
      is_integer = dtypes[0] == np.int32
      return [self._emit("from_integer", _new(shape), *inputs)] if is_integer else inputs
    if np.int32 in dtypes or dtype not in (np.float32, np.bool_):
      raise Untranslatable
    if name in _MIRRORED:
      name = _MIRRORED[name]
      inputs = inputs[::-1]
    if name == "square":
      name = "mul"
      inputs = inputs * 2
    if name in ELEMENTWISE and len(inputs) <= 3:
      return [self._emit(name, _new(shape), *inputs)]
    if name in ("reduce_sum", "reduce_max") and len(params["axes"]) == 1 and all(inputs[0].shape):
      return [self._reduced(name, inputs[0], params["axes"][0], shape)]
    if name == "top_k" and len(shape) == 1:
      both = _new((2 * shape[0],))
      views = both, self._contiguous(inputs[0])
      self.instructions.append(_Instruction(name, inputs[0].shape, views, shape[0]))
      return [both.cut(0, start, shape[0]) for start in (0, shape[0])]
    raise Untranslatable

  def _moved(self, name: str, params: Any, inputs: list[_View], outputs: Any) -> list[_View]:
    """The results of a primitive that computes nothing, or none for any other."""
    shapes = [output.aval.shape for output in outputs]
    if name == "stop_gradient":
      return inputs
    if name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
      return [self._reshaped(inputs[0], shapes[0])]
    if name == "broadcast_in_dim":
      (x,) = inputs
      kept = zip(params["broadcast_dimensions"], x.shape, x.strides, strict=True)
      strides = {axis: stride for axis, size, stride in kept if size > 1}
      steps = tuple(strides.get(axis, 0) for axis in range(len(shapes[0])))
      return [_View(x.memory, shapes[0], steps, x.offset)]
    if name == "slice" and set(params["strides"] or ()) <= {1}:
      (x,) = inputs
      for axis, start in enumerate(params["start_indices"]):
        x = x.cut(axis, start, shapes[0][axis])
      return [x]
    if name == "unstack":
      slices = (inputs[0].cut(params["axis"], i, 1) for i in range(len(shapes)))
      return [self._reshaped(x, shapes[0]) for x in slices]
    if name == "split":
      return _pieces(inputs[0], params["axis"], params["sizes"])
    if name == "concatenate":
      whole = _new(shapes[0])
      axis = params["dimension"]
      sizes = [x.shape[axis] for x in inputs]
      for piece, x in zip(_pieces(whole, axis, sizes), inputs, strict=True):
        self._emit("copy", piece, x)
      return [whole]
    return []

  def _reduced(self, name: str, x: _View, axis: int, shape: tuple[int, ...]) -> _View:
    if axis == len(x.shape) - 1:
      out = _new(shape)
      views = self._reshaped(out, (*shape, 1)), self._contiguous(x)
      self.instructions.append(_Instruction(name, x.shape, views))
      return out
    total, *others = (self._reshaped(x.cut(axis, i, 1), shape) for i in range(x.shape[axis]))
    for other in others:
      total = self._emit("add" if name == "reduce_sum" else "max", _new(shape), total, other)
    return total

  def _reshaped(self, x: _View, shape: tuple[int, ...]) -> _View:
    x = self._contiguous(x)
    return dataclasses.replace(_View.whole(x.memory, shape), offset=x.offset)

  def _contiguous(self, x: _View) -> _View:
    return x if x.is_contiguous else self._emit("copy", _new(x.shape), x)

  def _constant(self, value: Any) -> _View:
    array = np.asarray(value)
    if array.dtype.kind == "i":  # by its bits, as the kernels hold integers
      array = array.astype(np.int32).view(np.float32)
    memory = _Memory(array.size, CONSTANTS, len(self.constants))
    self.constants += list(array.astype(np.float32).ravel())
    return _View.whole(memory, array.shape)

  def _emit(self, op: str, out: _View, *inputs: _View) -> _View:
    """An input of rank 0, or an axis of size 1, is broadcast."""
    if math.prod(out.shape):
      self.instructions.append(_Instruction(op, out.shape, (out, *inputs)))
    return out


def _new(shape: Sequence[int]) -> _View:
  return _View.whole(_Memory(math.prod(shape)), shape)


def _pieces(whole: _View, axis: int, sizes: Sequence[int]) -> list[_View]:
  return [whole.cut(axis, int(sum(sizes[:i])), int(size)) for i, size in enumerate(sizes)]
