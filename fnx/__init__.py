"""Qwen3.8-Flash-Next in JAX and Flax, readable and bit-exact."""

from fnx.config import Config
from fnx.engine import Engine, Generation, load
from fnx.errors import FnxError
from fnx.model import Parts

__all__ = ["Config", "Engine", "FnxError", "Generation", "Parts", "load"]
