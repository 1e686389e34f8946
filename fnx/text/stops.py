"""Finding stop strings in growing text, at a cost that does not depend on their number.

This is Aho and Corasick's automaton. A stream also needs its depth, which libraries do not give.
"""

import collections
import dataclasses
import functools


@dataclasses.dataclass(eq=False, slots=True)
class Progress:
  """The longest end of the text so far that begins a stop string."""

  length: int = 0
  completed: int = 0  # the length of the longest stop string that ends here
  longer: dict[str, "Progress"] = dataclasses.field(default_factory=dict)
  shorter: "Progress | None" = None

  def after(self, character: str) -> "Progress":
    progress = self
    while character not in progress.longer and progress.shorter:
      progress = progress.shorter
    return progress.longer.get(character, progress)


@functools.lru_cache(maxsize=16)
def before_any_text(stops: tuple[str, ...]) -> Progress:
  root = Progress()
  for stop in stops:
    node = root
    for character in stop:
      node = node.longer.setdefault(character, Progress(node.length + 1))
    node.completed = len(stop)
  by_length = collections.deque([root])
  while by_length:
    node = by_length.popleft()
    for character, child in node.longer.items():
      child.shorter = node.shorter.after(character) if node.shorter else root
      child.completed = child.completed or child.shorter.completed
      by_length.append(child)
  return root
