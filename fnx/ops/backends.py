"""Which code runs the exact ops. Each back end keeps the contract, and has bits of its own."""

import functools
import logging
import os

import jax

from fnx.errors import FnxError, check_choice
from fnx.ops.cpu import library

BACKENDS = ("auto", "xla", "cpu", *(f"cpu-{isa}" for isa in library.ISAS))


def resolve_backend(name: str = "auto") -> str:
  """Gives "xla", or "cpu-" and an instruction set. One that was asked for by name runs or raises.

  "auto" is $FNX_BACKEND, or else the kernels if they are built and JAX runs on the CPU.
  """
  name = (os.environ.get("FNX_BACKEND") or name) if name == "auto" else name
  check_choice("the back end", name, BACKENDS)
  if name in ("auto", "xla"):
    return _best() if name == "auto" and jax.default_backend() == "cpu" else "xla"
  if jax.default_backend() != "cpu":
    raise FnxError(f"the back end {name} runs on the CPU, but JAX runs on {jax.default_backend()}")
  offered = [f"cpu-{isa}" for isa in library.supported()]
  if name not in ("cpu", *offered):
    raise FnxError(f"this processor cannot run {name}; it has {', '.join(offered)}")
  return offered[0] if name == "cpu" else name


def isa_for(backend: str, exact: bool = True) -> str | None:
  """The kernels' instruction set, or None for XLA, which has all the inexact forms."""
  name = resolve_backend(backend) if exact else "xla"
  return None if name == "xla" else name.removeprefix("cpu-")


@functools.cache
def _best() -> str:
  try:
    return f"cpu-{library.supported()[0]}"
  except FnxError as error:
    logging.getLogger("fnx").warning("Using XLA, which is several times slower: %s.", error)
    return "xla"
