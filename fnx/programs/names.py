"""Names for programs, such that equal programs have one name in every process.

A program that fnx's own code makes from plain values can be named before it is traced. Any other
is named after the text that tracing gives.
"""

import dataclasses
import functools
import hashlib
import operator
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flax
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from fnx.ops.backend import Backend
from fnx.ops.mapped import ExpertFiles
from fnx.programs import monkeypatches
from fnx.system import machine, sources

_PLAIN = (type(None), bool, int, float, str, np.generic, np.dtype)
_LIBRARIES = ("builtins", "functools", "jax", "jaxlib", "ml_dtypes", "numpy")
_OF_THE_COMPILER = re.compile("optimization|fitting|shardy|pgle|xla")  # among JAX's settings


class _Foreign(Exception):
  """A value whose effect on a program cannot be known without running it."""


def before_tracing(*ingredients: Any) -> str | None:
  if (code := monkeypatches.name_of_the_code()) is None:
    return None
  settings = jax.config.values, os.environ.get("FNX_BACKEND")
  versions = jax.__version__, flax.__version__, np.__version__
  try:
    return _digest(code, repr((settings, versions)), *_words(ingredients, []))
  except _Foreign:
    return None


def of_text(
  text: str, constants: Sequence[Any], options: Mapping[str, Any], devices: Sequence[Any]
) -> str:
  values = (hashlib.sha256(np.asarray(each).tobytes()).hexdigest() for each in constants)
  return _digest(text, *values, repr(options), target(devices))


def target(devices: Sequence[Any]) -> str:
  """What decides the machine code, besides the program."""
  compiler = jax.__version__, jax.lib.__version__, devices[0].client.platform_version
  efforts = {name: x for name, x in jax.config.values.items() if _OF_THE_COMPILER.search(name)}
  hardware = machine.processor(), devices[0].device_kind, [device.id for device in devices]
  return repr((compiler, efforts, os.environ.get("XLA_FLAGS"), hardware))


def _digest(*words: str) -> str:
  return hashlib.sha256("\0".join(words).encode()).hexdigest()


def _words(value: Any, files: list[ExpertFiles]) -> Iterator[str]:
  """All that tracing can learn from `value`. `files` are those met so far."""
  if isinstance(value, _PLAIN):
    yield repr(value)
  elif isinstance(value, type | types.FunctionType):
    yield _name_of(value)
  else:
    yield _name_of(type(value)) + "("
    for part in _parts(value, files):
      yield from _words(part, files)
    yield ")"


def _parts(value: Any, files: list[ExpertFiles]) -> Sequence[Any]:
  match value:
    case jax.ShapeDtypeStruct():
      return str((value.shape, value.dtype, value.weak_type)), value.sharding
    case jax.tree_util.PyTreeDef():
      return value.node_data(), *value.children()
    case tuple() | list():
      return value
    case Mapping():
      return list(value.items())
    case functools.partial():
      return value.func, value.args, value.keywords
    case Backend():
      return value.name, value.build
    case ExpertFiles() if value in files:
      return [files.index(value)]
    case ExpertFiles():
      files.append(value)
      return value.layout
    case NamedSharding():
      return repr(value), value.mesh
    case Sharding() if len(value.device_set) == 1:
      return [repr(value)]
    case Mesh():
      return repr(value), str(value.device_ids.tolist())
    case _ if dataclasses.is_dataclass(value):
      return [getattr(value, field.name) for field in dataclasses.fields(value)]
  raise _Foreign


def _name_of(code: Any) -> str:
  """Of a class or a function. A wrapper may have borrowed the name of one of fnx's."""
  name = f"{code.__module__}:{code.__qualname__}"
  if code.__module__ in sources.MODULES:
    module = sys.modules[code.__module__]
    is_known = "<" not in name and operator.attrgetter(code.__qualname__)(module) is code
  else:
    is_known = isinstance(code, type) and code.__module__.partition(".")[0] in _LIBRARIES
  if not is_known:
    raise _Foreign
  return name
