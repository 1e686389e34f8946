"""Keeping a chat's strings from becoming control tokens, alone or with their neighbours.

A wedge is driven into each string that could, and is taken out when the text has been tokenised.
"""

import re
import uuid
from collections.abc import Callable, Collection
from typing import Any

WEDGE = str(uuid.uuid4().int)[:20]  # digits, which none of a template's filters changes


class Wedges:
  def __init__(self, controls: Collection[str]) -> None:
    self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
    self._beginning = re.compile(f"(?={self._control.pattern})(?s:.)")
    self._heads = tuple({each[:end] for each in controls for end in range(1, len(each))})
    self._tails = tuple({each[start:] for each in controls for start in range(1, len(each))})
    self._all = "\0".join(controls)

  def count(self, rendered: str) -> int:
    """Of the control tokens."""
    return len(self._control.findall(rendered))

  def inside(self, text: str) -> str:
    """Breaks the control tokens that it spells out."""
    return self._beginning.sub(rf"\g<0>{WEDGE}", text) if self._control.search(text) else text

  def at_the_edges(self, text: str) -> str:
    """Breaks those of which it could be a piece, even once the template has trimmed it."""
    if not (core := text.strip()):
      return text
    is_within = core in self._all
    before = WEDGE * (is_within or core.startswith(self._tails))
    after = WEDGE * (is_within or core.endswith(self._heads))
    return text.replace(core, before + core + after, 1) if before or after else text


def map_strings(change: Callable[[str], str], value: Any) -> Any:
  """Of JSON, with its keys."""
  if isinstance(value, dict):
    return {map_strings(change, key): map_strings(change, item) for key, item in value.items()}
  if isinstance(value, list):
    return [map_strings(change, item) for item in value]
  return change(value) if isinstance(value, str) else value
