"""Joining the launches of a traced function into sequences, for `kernels/cuda/sequence.h`.

A launch joins those before it until it needs something that XLA must first compute from them, or
the sequence is full. The same kernels run on the same values, so no bit changes.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from fnx.ops.cuda.launches import LAUNCH, Launch, packed

_CALLS = "jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call"
# These only rename a buffer, as long as they keep its size and its dtype.
_VIEWS = "reshape", "squeeze", "broadcast_in_dim", "slice", "convert_element_type", "stop_gradient"
_MOST_BLOCKS = 2**14  # of a step. Beside more, a launch costs nothing.


class _Value:
  """A variable of the trace, in one call of the function that holds it."""

  def __init__(self, aval: Any, array: Any = None) -> None:
    self.aval = aval
    self.array = array  # once it has been computed
    self.buffer = self  # or the value that it is a view of


@dataclasses.dataclass(eq=False)
class _Node:
  equation: Any
  inputs: list[_Value]
  outputs: list[_Value]

  @property
  def is_view(self) -> bool:
    return any(output.buffer is not output for output in self.outputs)

  @property
  def launch(self) -> Launch:
    return self.equation.params["launch"]

  @property
  def overwritten(self) -> dict[_Value, _Value]:
    """The buffers that its launch changes in place, each with the output that it becomes."""
    return {self.inputs[i].buffer: self.outputs[j] for i, j in self.launch.in_place}

  def run(self) -> None:
    primitive = self.equation.primitive
    params = primitive.get_bind_params(self.equation.params)
    with self.equation.ctx.manager:
      results = primitive.bind(*(value.array for value in self.inputs), **params)
    arrays = results if primitive.multiple_results else [results]
    for output, array in zip(self.outputs, arrays, strict=True):
      output.array = array


def run_joined(function: Callable[..., Any], *arguments: Any) -> Any:
  traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
  inputs = list(map(_Value, traced.in_avals, jax.tree.leaves(arguments)))
  nodes: list[_Node] = []
  outputs = _inline(traced, inputs, nodes)
  _run(_needed(nodes, outputs), outputs)
  return jax.tree.unflatten(jax.tree.structure(shapes), [value.array for value in outputs])


def _inline(traced: Any, inputs: list[_Value], nodes: list[_Node]) -> list[_Value]:
  """Adds its equations to `nodes`, with those of any call that launches. Returns its outputs."""
  jaxpr = traced.jaxpr
  constants = (
    _Value(x.aval, array) for x, array in zip(jaxpr.constvars, traced.consts, strict=True)
  )
  values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

  def value_of(atom: Any) -> _Value:
    return _Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

  for equation in jaxpr.eqns:
    operands = list(map(value_of, equation.invars))
    if (called := _called(equation)) and _launches(called):
      results = _inline(called, operands, nodes)
    else:
      results = [_Value(variable.aval) for variable in equation.outvars]
      if _is_view(equation):
        results[0].buffer = operands[0].buffer
      nodes.append(_Node(equation, operands, results))
    values.update(zip(equation.outvars, results, strict=True))
  return list(map(value_of, jaxpr.outvars))


def _called(equation: Any) -> Any:
  if equation.primitive.name not in _CALLS:
    return None
  return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def _launches(traced: Any) -> bool:
  equations = traced.jaxpr.eqns
  inner = filter(None, map(_called, equations))
  return any(each.primitive is LAUNCH for each in equations) or any(map(_launches, inner))


def _is_view(equation: Any) -> bool:
  if equation.primitive.name not in _VIEWS:
    return False
  axes = equation.params.get("dimensions") or equation.params.get("broadcast_dimensions") or ()
  if list(axes) != sorted(axes):  # it also transposes
    return False
  before, after = equation.invars[0].aval, equation.outvars[0].aval
  return (before.size, before.dtype) == (after.size, after.dtype)


def _needed(nodes: Sequence[_Node], outputs: Iterable[_Value]) -> list[_Node]:
  """XLA could no longer drop an unused launch once it was a step."""
  wanted = set(outputs)
  kept = []
  for node in reversed(nodes):
    if node.equation.effects or not wanted.isdisjoint(node.outputs):
      kept.append(node)
      wanted.update(node.inputs)
  return kept[::-1]


def _run(nodes: Sequence[_Node], outputs: Sequence[_Value]) -> None:
  reads = (value for node in nodes if not node.is_view for value in node.inputs)
  readers = collections.Counter(value.buffer for value in (*reads, *outputs))
  sequence = _Sequence()
  for node in nodes:
    if _may_be_a_step(node):
      if not sequence.has_room_for(node, readers):
        sequence = sequence.run()
      sequence.steps.append(node)
    elif node.equation.effects:  # these keep their order
      sequence = sequence.run()
      node.run()
    elif any(value.array is None for value in node.inputs):
      sequence.afterwards.append(node)
    else:
      node.run()
  sequence.run()


def _may_be_a_step(node: _Node) -> bool:
  if node.equation.primitive is not LAUNCH:
    return False
  launch = node.launch
  buffers = [value.buffer for value in node.inputs]
  reads_what_it_changes = any(buffers.count(buffer) > 1 for buffer in node.overwritten)
  has_kind = launch.library.layouts[launch.kernel].kind >= 0
  return has_kind and 0 < launch.blocks <= _MOST_BLOCKS and not reads_what_it_changes


@dataclasses.dataclass
class _Sequence:
  steps: list[_Node] = dataclasses.field(default_factory=list)
  afterwards: list[_Node] = dataclasses.field(default_factory=list)  # these need its results

  def has_room_for(self, node: _Node, readers: collections.Counter[_Value]) -> bool:
    library = node.launch.library
    room = library.layouts["Sequence"].fields
    together = [*self.steps, node]
    words = sum(len(step.launch.arguments) for step in together) // 8
    written = {output for step in self.steps for output in step.outputs}
    gone = {buffer for step in self.steps for buffer in step.overwritten}
    buffers = [value.buffer for value in node.inputs]
    return (
      len(together) <= len(room["steps"])
      and words <= len(room["words"])
      and all(step.launch.library == library for step in self.steps)
      and all(buffer in written or buffer.array is not None for buffer in buffers)
      and gone.isdisjoint(buffers)
      # XLA copies a buffer that others still need, which it can do only between launches.
      and all(readers[buffer] == 1 for buffer in written.intersection(node.overwritten))
    )

  def run(self) -> "_Sequence":
    """Returns the next one."""
    if len(self.steps) > 1:
      _launch_together(self.steps)
    for node in self.steps * (len(self.steps) == 1) + self.afterwards:
      node.run()
    return _Sequence()


def _launch_together(steps: Sequence[_Node]) -> None:
  library = steps[0].launch.library
  written = {output for step in steps for output in step.outputs}
  read = (value.buffer for step in steps for value in step.inputs)
  operands = list(dict.fromkeys(buffer for buffer in read if buffer not in written))
  numbers = {buffer: number for number, buffer in enumerate(operands)}
  results: list[jax.ShapeDtypeStruct] = []
  in_place = []
  for step in steps:
    sources = {output: buffer for buffer, output in step.overwritten.items()}
    for output, result in zip(step.outputs, step.launch.results, strict=True):
      if (source := sources.get(output)) in written:
        numbers[output] = numbers[source]
        continue
      if source:
        in_place.append((numbers[source], len(results)))
      numbers[output] = len(operands) + len(results)
      results.append(result)

  first_word = int(library.layouts["Sequence"].fields["words"][0].split()[0])
  arguments = b""
  pointers = []
  listed = []
  end = 0
  for step, waits in zip(steps, _waits(steps), strict=True):
    launch = step.launch
    buffers = [numbers[value.buffer] for value in (*step.inputs, *step.outputs)]
    start = first_word + len(arguments)
    pointers += [(start + offset, buffers[own]) for offset, own in launch.pointers]
    end += launch.blocks
    kind = library.layouts[launch.kernel].kind
    listed.append({"kind": kind, "first_word": len(arguments) // 8, "end": end, "waits": waits})
    arguments += launch.arguments
  words = memoryview(arguments).cast("q").tolist()
  struct, _ = packed(library, "Sequence", count=len(steps), steps=listed, words=words)

  arrays = [buffer.array for buffer in operands]
  for operand, number in in_place:
    arrays[operand] = arrays[operand].reshape(results[number].shape)
  launch = Launch(
    library, "Sequence", end, struct, tuple(pointers), tuple(results), tuple(in_place)
  )
  found = launch(*arrays)
  for output in (output for step in steps for output in step.outputs):
    output.array = found[numbers[output] - len(operands)].reshape(output.aval.shape)


def _waits(steps: Sequence[_Node]) -> list[int]:
  """A step waits for those that write what it reads, and for those that read what it changes."""

  def must_wait(step: _Node, earlier: _Node) -> bool:
    reads_its_output = any(value.buffer in earlier.outputs for value in step.inputs)
    return reads_its_output or any(value.buffer in step.overwritten for value in earlier.inputs)

  return [
    sum(must_wait(step, earlier) << i for i, earlier in enumerate(steps[:place]))
    for place, step in enumerate(steps)
  ]
