"""The ops on one back end."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from fnx.ops.backend import Backend


@dataclasses.dataclass(frozen=True)
class Ops:
  """Has each op of `fnx.ops` as a method. It is looked up at each use, so a patch takes effect."""

  backend: Backend

  def __getattr__(self, name: str) -> Callable[..., Any]:
    return functools.partial(getattr(sys.modules["fnx.ops"], name), backend=self.backend)
