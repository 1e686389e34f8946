"""The impure edge: requests, compiled programs and prefix checkpoints.

To follow a request, read `scheduler.py`, which says what runs next, `programs.py`, which runs it,
and `request.py`, which records the result.
"""

from fnx.engine.engine import Engine, load
from fnx.engine.planning import Plan, plan
from fnx.engine.prefix_cache import PrefixCache
from fnx.engine.request import Delta, Generation, Ticket
from fnx.engine.scheduler import Batch
from fnx.engine.scoring import Scores
from fnx.text.tokenizer import Tokenizer

__all__ = [
  "Batch",
  "Delta",
  "Engine",
  "Generation",
  "Plan",
  "PrefixCache",
  "Scores",
  "Ticket",
  "Tokenizer",
  "load",
  "plan",
]
