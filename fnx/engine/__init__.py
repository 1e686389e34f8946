"""The impure edge: compiled programs, requests, prefix checkpoints, and text."""

from fnx.engine.batch import Batch
from fnx.engine.engine import Engine, load
from fnx.engine.generation import Generation
from fnx.engine.planning import Plan, plan
from fnx.engine.prefix_cache import PrefixCache
from fnx.engine.ticket import Ticket
from fnx.text.tokenizer import Tokenizer

__all__ = [
  "Batch",
  "Engine",
  "Generation",
  "Plan",
  "PrefixCache",
  "Ticket",
  "Tokenizer",
  "load",
  "plan",
]
