"""From JAX's primitives to instructions. Those that have none are first rewritten into others."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fnx.translation import indexing, kinds, rewrites
from fnx.translation.instructions import Untranslatable
from fnx.translation.views import Shape, Strided
from fnx.translation.writer import Writer

_NAMED_ALIKE = "max min abs sign floor sqrt exp log log1p tanh erf erfc sin cos"
_OF_FLOATS = {name: name for name in _NAMED_ALIKE.split()} | {
  **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negate"},
  **{"eq": "equal", "ne": "unequal", "lt": "less", "le": "at_most", "logistic": "sigmoid"},
}
_OF_INTEGERS = {
  **{"add": "integer_add", "sub": "integer_subtract", "mul": "integer_multiply"},
  **{"eq": "integer_equal", "and": "and", "or": "or", "xor": "xor", "shift_left": "shift_left"},
}
_OF_SIGNED = {"lt": "integer_less", "div": "integer_divide"}
# By the kind of a primitive's first operand.
_ELEMENTWISE = {
  "f": _OF_FLOATS,
  "i": _OF_INTEGERS | _OF_SIGNED | {"shift_right_arithmetic": "shift_right_signed"},
  "u": _OF_INTEGERS | {"div": "unsigned_divide", "shift_right_logical": "shift_right"},
  "b": _OF_INTEGERS | _OF_SIGNED,
}
_CALLS = "jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"
_UNCHANGING = "stop_gradient", "copy", "name", "optimization_barrier"


class Translator:
  def __init__(self) -> None:
    self.writer = Writer()

  def run(self, jaxpr: Any, constants: list[Strided], arguments: list[Strided]) -> list[Strided]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def array(atom: Any) -> Strided:
      dtype = atom.aval.dtype
      if isinstance(atom, core.Literal):
        return self.writer.constant(np.asarray(atom.val).astype(dtype))
      return known[atom]

    for equation in jaxpr.eqns:
      outputs = self._translate(equation, list(map(array, equation.invars)))
      known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(array, jaxpr.outvars))

  def _call(self, inner: Any, inputs: list[Strided]) -> list[Strided]:
    constants = list(map(self.writer.constant, getattr(inner, "consts", ())))
    return self.run(getattr(inner, "jaxpr", inner), constants, inputs)

  def _rewritten(
    self, rewrite: Callable[..., Any], inputs: list[Strided], dtypes: Sequence[Any]
  ) -> list[Strided]:
    shapes = map(jax.ShapeDtypeStruct, (x.shape for x in inputs), map(kinds.held_as, dtypes))
    return self._call(jax.make_jaxpr(rewrite)(*shapes), inputs)

  def _translate(self, equation: Any, inputs: list[Strided]) -> list[Strided]:
    name = equation.primitive.name
    params = equation.params
    results = [output.aval for output in equation.outvars]
    if name in _CALLS and params.get("name") == rewrites.FUSED:
      return [self.writer.apply("fused", *inputs)]
    if name in _CALLS:
      return self._call(params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "cond":
      return self._any_branch(params["branches"], *inputs)
    dtypes = [atom.aval.dtype for atom in equation.invars]
    for dtype in (*dtypes, *(result.dtype for result in results)):
      kinds.check(dtype, name)
    if moved := self._moved(name, params, inputs, [result.shape for result in results]):
      return moved
    outputs = self._computed(name, params, inputs, dtypes)
    if kinds.is_narrow(dtype := results[0].dtype):
      narrowed = functools.partial(kinds.narrowed, dtype=dtype)
      outputs[:1] = self._rewritten(narrowed, outputs[:1], [dtype])
    return outputs

  def _any_branch(self, branches: Any, index: Strided, *inputs: Strided) -> list[Strided]:
    """All of them run, which is safe since no instruction can fault."""
    outputs = (self._call(branch, list(inputs)) for branch in branches)
    return [self._selected(index, *cases) for cases in zip(*outputs, strict=True)]

  def _selected(self, which: Strided, first: Strided, *others: Strided) -> Strided:
    apply = self.writer.apply
    for number, case in enumerate(others):
      is_later = apply("integer_less", self.writer.constant(number), which) if number else which
      first = apply("select", is_later, first, case)
    return first

  def _moved(
    self, name: str, params: Any, inputs: list[Strided], shapes: list[Shape]
  ) -> list[Strided]:
    """The results of a primitive that computes nothing, or none for any other."""
    if name in _UNCHANGING:
      return inputs
    if name == "iota":
      (shape,) = shapes
      axis = params["dimension"]
      counted = np.arange(shape[axis]).astype(params["dtype"])
      return [self.writer.constant(counted).broadcast(shape, [axis])]
    x = inputs[0] if inputs else None
    if x is None or not shapes:
      raise Untranslatable(name)
    match name:
      case "squeeze":
        return [self.writer.reshaped(x, shapes[0])]
      case "reshape":
        ordered = x.with_axes(params["dimensions"] or range(len(x.shape)))
        return [self.writer.reshaped(ordered, shapes[0])]
      case "transpose":
        return [x.with_axes(params["permutation"])]
      case "broadcast_in_dim":
        return [x.broadcast(shapes[0], params["broadcast_dimensions"])]
      case "slice":
        for axis, start in enumerate(params["start_indices"]):
          step = params["strides"][axis] if params["strides"] else 1
          x = x.cut(axis, int(start), shapes[0][axis], int(step))
        return [x]
      case "rev":
        for axis in params["dimensions"]:
          x = x.cut(axis, x.shape[axis] - 1, x.shape[axis], -1)
        return [x]
      case "unstack":
        return [x.at(params["axis"], i) for i in range(len(shapes))]
      case "split":
        return x.pieces(params["axis"], params["sizes"])
      case "concatenate":
        whole = Strided.new(shapes[0])
        axis = params["dimension"]
        pieces = whole.pieces(axis, [each.shape[axis] for each in inputs])
        for piece, each in zip(pieces, inputs, strict=True):
          self.writer.apply("copy", each, out=piece)
        return [whole]
      case "select_n":
        return [self._selected(*inputs)]
      case indexing.TAKE:
        return [self.writer.take(*inputs)]
    return []

  def _computed(
    self, name: str, params: Any, inputs: list[Strided], dtypes: list[Any]
  ) -> list[Strided]:
    """In 32 bits, whatever the dtypes."""
    apply = self.writer.apply
    x = inputs[0]
    kind = kinds.kind_of(dtypes[0])
    is_uniform = all(kinds.kind_of(dtype) == kind for dtype in dtypes)
    if is_uniform and (op := _ELEMENTWISE[kind].get(name)):
      return [apply(op, *inputs)]
    match name, kind:
      case "convert_element_type", _ if op := kinds.conversion(dtypes[0], params["new_dtype"]):
        return inputs if op == "copy" else [apply(op, x)]
      case "bitcast_convert_type", _ if dtypes[0].itemsize == params["new_dtype"].itemsize == 4:
        return inputs
      case "shift_right_logical", "i" if not kinds.is_narrow(dtypes[0]):
        return [apply("shift_right", *inputs)]
      case "rsqrt", "f":
        return [apply("divide", self.writer.constant(1.0), apply("sqrt", x))]
      case "pow", "f" if is_uniform:
        return [apply("power", *inputs)]
      case "round", "f" if params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return [apply("nearest", x)]
      case "reduce_sum", "f":
        return [functools.reduce(self._summed, sorted(params["axes"], reverse=True), x)]
      case "reduce_sum", _:
        return [self._reduced("integer_sum", x, params["axes"])]
      case "reduce_max", "f":
        return [self._reduced("largest", x, params["axes"])]
      case ("reduce_max", "i" | "b") | ("reduce_or", "b"):
        return [self._reduced("integer_largest", x, params["axes"])]
      case "dot_general", "f" if is_uniform:
        return [self._contracted(*inputs, *params["dimension_numbers"])]
      case "top_k", "f" | "i" | "b" if params.get("axis", -1) in (-1, len(x.shape) - 1):
        return self._top_k(x, apply("ordered", x) if kind == "f" else x, params["k"])
    return self._rewritten(rewrites.find(name, kind, params), inputs, dtypes)

  def _summed(self, x: Strided, axis: int) -> Strided:
    ones = self.writer.constant(1.0).broadcast(x.shape)
    if axis == len(x.shape) - 1:
      return self.writer.along_rows("dot", x, ones)
    return self.writer.down_columns(x, ones, axis)

  def _reduced(self, op: str, x: Strided, axes: Sequence[int]) -> Strided:
    """In any order, which changes no bit."""
    return self.writer.along_rows(op, self._with_last(x, [], axes))

  def _with_last(self, x: Strided, first: Sequence[int], last: Sequence[int]) -> Strided:
    """The `first` axes, then the others, and then the `last` as one."""
    others = [axis for axis in range(len(x.shape)) if axis not in (*first, *last)]
    x = x.with_axes([*first, *others, *last])
    kept = len(first) + len(others)
    return self.writer.reshaped(x, (*x.shape[:kept], math.prod(x.shape[kept:])))

  def _contracted(self, a: Strided, b: Strided, *axes: Any) -> Strided:
    (summed_a, summed_b), (shared_a, shared_b) = axes
    is_along_rows = len(a.shape) - 1 in summed_a and len(b.shape) - 1 in summed_b
    a = self._with_last(a, shared_a, summed_a)
    b = self._with_last(b, shared_b, summed_b)
    shape = *a.shape[:-1], *b.shape[len(shared_b) :]
    last = len(shape) - 1
    of_b = *range(len(shared_b)), *range(len(a.shape) - 1, len(shape))
    a = a.broadcast(shape, [*range(len(a.shape) - 1), last])
    b = b.broadcast(shape, of_b)
    if is_along_rows:
      return self.writer.along_rows("dot", a, b)
    return self.writer.down_columns(a, b, last)

  def _top_k(self, x: Strided, keys: Strided, count: int) -> list[Strided]:
    places = self.writer.best(keys, count)
    starts = np.arange(0, math.prod(x.shape), x.shape[-1]).reshape(*x.shape[:-1], 1)
    in_all = places
    if starts.size > 1:
      in_all = self.writer.apply("integer_add", places, self.writer.constant(starts))
    return [self.writer.take(x, in_all), places]
