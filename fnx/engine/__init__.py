"""The impure edge: compiled programs, requests, and text."""

from fnx.engine.engine import Engine, load
from fnx.engine.generation import Generation
from fnx.engine.tokenizer import Tokenizer

__all__ = ["Engine", "Generation", "Tokenizer", "load"]
