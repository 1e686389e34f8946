"""Qwen3.8-Flash-Next in JAX and Flax, readable and bit-exact."""

from fnx.system import sources  # noqa: F401 (it reads the files before Python does)

# isort: split
from fnx.config import Config
from fnx.engine import Engine, Generation, load
from fnx.errors import FnxError
from fnx.model import Parts
from fnx.programs import monkeypatches
from fnx.programs.program import jit

__all__ = ["Config", "Engine", "FnxError", "Generation", "Parts", "jit", "load"]

monkeypatches.as_imported()
