"""The impure edge: requests, compiled programs and saved prefixes.

To follow a request, read `scheduler.py`, which says what runs next, `programs.py`, which runs it,
and `request.py`, which records the result.
"""

from fnx.engine.engine import Engine
from fnx.engine.loading import load
from fnx.engine.planning import Plan, plan
from fnx.engine.request import Ticket
from fnx.engine.results import Delta, Generation
from fnx.engine.scheduler import Batch
from fnx.engine.scoring import Scores
from fnx.engine.settings import Settings
from fnx.engine.validation import Validator

__all__ = [
  "Batch",
  "Delta",
  "Engine",
  "Generation",
  "Plan",
  "Scores",
  "Settings",
  "Ticket",
  "Validator",
  "load",
  "plan",
]
