"""A function, compiled for arguments of one form.

It is looked for in memory and then on disk, first by its name before tracing and then by its text.
"""

import contextlib
import ctypes
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import NamedSharding, Sharding

from fnx.ops import mapped
from fnx.ops.backend import compiler_options, find_backend
from fnx.programs import monkeypatches, names, progress, store
from fnx.system.devices import default_device

_NAMES_IN_MEMORY = 128  # a program has two
_MOST_CONSTANT_BYTES = 2**26  # more are weights, which belong among the arguments
_PYTHON_CALLBACK = re.compile(r'custom_call @"?\w*callback')
# The ops keep their traces. Those of code that has since been unpatched must not get a name.
_tracing_for_a_name = jax.make_user_context(False)


class _Built(NamedTuple):
  executable: jax.stages.Compiled  # it takes and returns leaves
  structure: Any  # of the outputs


class Program:
  """The `arguments` may be shapes. Which files hold their mapped experts is data, like the rest."""

  def __init__(
    self,
    label: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    donated: Sequence[int] = (),
    out_sharding: Sharding | None = None,
    shows_progress: bool = True,
  ) -> None:
    self._files = mapped.files_of(arguments)
    self._numbers = np.array([files.number for files in self._files], np.int32)
    leaves, structure = jax.tree.flatten(tuple(arguments))
    shapes = list(map(_shape_of, leaves))
    recipe = _Recipe(function, structure, shapes, options, tuple(donated), out_sharding)
    name = names.before_tracing(recipe, names.target(recipe.devices))
    self.was_in_memory = True

    def build() -> _Built:
      self.was_in_memory = False
      with progress.compiling(label, shows_progress):
        return _read(name, recipe) or _traced(name, recipe, label)

    built: _Built = _once(name, build) if name else build()
    self._executable, self._structure = built

  def __call__(self, *arguments: Any) -> Any:
    outputs = self._executable(self._numbers, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(self._structure, outputs)

  @property
  def output_shapes(self) -> Any:
    return jax.tree.unflatten(self._structure, self._executable.out_info)

  @property
  def scratch_bytes(self) -> int:
    analysis: Any = self._executable.memory_analysis()
    return analysis.temp_size_in_bytes


def jit(
  function: Callable[..., Any], *, donate_argnums: int | Sequence[int] = (), exact: bool = True
) -> Callable[..., Any]:
  """`jax.jit` for a whole step, kept on disk as the engine's programs are. It shows progress.

  Its arguments are positional pytrees of arrays, and JAX cannot transform it further. With `exact`
  it has the compiler options that the engine's bits need.
  """
  donated = np.atleast_1d(donate_argnums).tolist()
  label = getattr(getattr(function, "func", function), "__name__", "a step").strip("_")
  programs: dict[Hashable, Program] = {}

  def call(*arguments: Any) -> Any:
    leaves, structure = jax.tree.flatten(arguments)
    key = monkeypatches.current(), structure, *map(_shape_of, leaves)
    if key not in programs:
      options = compiler_options(find_backend("auto"), is_round=False) if exact else {}
      programs[key] = Program(label, function, arguments, options, donated)
    return programs[key](*arguments)

  return call


def eval_shape(function: Callable[..., Any], *constants: Any) -> Any:
  """The shapes of function(*constants), without tracing it if they have been found before."""

  def traced() -> Any:
    with _tracing_for_a_name(bool(name)):
      return jax.eval_shape(functools.partial(function, *constants))

  def stored() -> Any:
    assert name
    if (shapes := store.read(name)) is None:
      store.write(name, shapes := traced())
    return shapes

  name = names.before_tracing(function, constants)
  return jax.tree.map(lambda x: x, _shapes_once(name).filled(stored)) if name else traced()


@dataclasses.dataclass(frozen=True)
class _Recipe:
  function: Callable[..., Any]
  structure: Any  # of the arguments
  shapes: list[jax.ShapeDtypeStruct]
  options: Mapping[str, Any]
  donated: tuple[int, ...]
  out_sharding: Sharding | None

  @property
  def devices(self) -> list[Any]:
    for sharding in (self.out_sharding, *(shape.sharding for shape in self.shapes)):
      if isinstance(sharding, NamedSharding):
        return list(np.ravel(sharding.mesh.devices))  # type: ignore[union-attr]
      if sharding:
        return list(sharding.device_set)
    return [default_device()]

  def lowered(self, label: str) -> tuple[jax.stages.Lowered, Any]:
    """And the structure of the outputs."""
    structures = []

    def on_leaves(numbers: jax.Array, *leaves: Any) -> list[Any]:
      arguments = mapped.with_numbers(self.structure.unflatten(leaves), numbers)
      outputs, structure = jax.tree.flatten(self.function(*arguments))
      structures.append(structure)
      return outputs

    on_leaves.__name__ = label
    owners = [i for i, each in enumerate(self.structure.children()) for _ in range(each.num_leaves)]
    jitted = jax.jit(
      on_leaves,
      donate_argnums=[i for i, owner in enumerate(owners, 1) if owner in self.donated],
      out_shardings=self.out_sharding,
      keep_unused=True,  # or the text would not say which leaves it takes
      compiler_options=dict(self.options),
    )
    numbers = np.zeros(len(mapped.files_of(self.structure.unflatten(self.shapes))), np.int32)
    return jitted.lower(numbers, *self.shapes), structures[0]


def _read(name: str | None, recipe: _Recipe) -> _Built | None:
  if name and (entry := store.read(name)):
    text_name, structure = entry
    if executable := _once(text_name, lambda: _loaded(text_name, recipe)):
      return _Built(executable, structure)
  return None


def _traced(name: str | None, recipe: _Recipe, label: str) -> _Built:
  monkeypatches.current()
  with _tracing_for_a_name(bool(name)):
    lowered, structure = recipe.lowered(label)
  text = lowered.as_text()
  # Newer JAX keeps large constants out of the text, and has no public way to list them.
  constants = getattr(lowered._lowering, "const_args", ())
  is_heavy = sum(constant.nbytes for constant in constants) > _MOST_CONSTANT_BYTES
  if is_heavy or _PYTHON_CALLBACK.search(text):  # the text does not say which function it calls
    return _Built(_compiled(lowered), structure)
  text_name = names.of_text(text, constants, recipe.options, recipe.devices)

  def compiled_and_stored() -> jax.stages.Compiled:
    executable = _compiled(lowered)
    if store.is_in_use():
      with contextlib.suppress(ValueError, NotImplementedError):  # JAX cannot write every kind
        store.write(text_name, serialize_executable.serialize(executable))
    return executable

  executable = _once(text_name, lambda: _loaded(text_name, recipe) or compiled_and_stored())
  if name:
    store.write(name, (text_name, structure))
  return _Built(executable, structure)


def _loaded(text_name: str, recipe: _Recipe) -> jax.stages.Compiled | None:
  if entry := store.read(text_name):
    devices = recipe.devices
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # compiling will say what is lacking
      load: Any = serialize_executable.deserialize_and_load
      return load(*entry, devices[0].client, devices)
  return None


def _compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
  executable = lowered.compile()
  # glibc would keep the hundreds of megabytes that the compiler has just freed.
  if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
    trim(0)
  return executable


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
  """Whether an array is committed to the default device makes no other program."""
  kind = jax.typeof(leaf)
  sharding = getattr(leaf, "sharding", None)
  is_on_a_mesh = isinstance(sharding, NamedSharding)
  if sharding and not is_on_a_mesh and sharding.device_set == {default_device()}:
    sharding = None
  return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


class _Place:
  """Of one value, which only one thread at a time tries to make."""

  def __init__(self, _name: str) -> None:
    self._lock = threading.Lock()
    self._value = None

  def filled(self, make: Callable[[], Any]) -> Any:
    with self._lock:
      self._value = self._value or make()
      return self._value


_place_of = functools.lru_cache(_NAMES_IN_MEMORY)(_Place)
_shapes_once = functools.lru_cache(_NAMES_IN_MEMORY)(_Place)


def _once(name: str, make: Callable[[], Any]) -> Any:
  return _place_of(name).filled(make)
