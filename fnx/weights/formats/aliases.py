"""Stored tensors under their published names, when two of them may have the same one."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")


def renamed(
  stored: Mapping[str, T], published: Callable[[str], str], rank: Callable[[str], int]
) -> dict[str, T]:
  """Of two for one name, the lower `rank` wins, and then the alphabet. File order never counts."""
  chosen: dict[str, str] = {}
  clashes = []
  for name in stored:
    rival = chosen.setdefault(target := published(name), name)
    if rival != name:
      chosen[target], loser = sorted((rival, name), key=lambda each: (rank(each), each))
      clashes.append((loser, target))
  if clashes:
    loser, target = min(clashes)
    logging.getLogger("fnx").warning(
      "Tensors %s and %s stand for one parameter, and only the first is used.%s",
      chosen[target],
      loser,
      f" The same goes for {len(clashes) - 1} more." * (len(clashes) > 1),
    )
  return {target: stored[name] for target, name in chosen.items()}
