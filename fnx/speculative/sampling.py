"""Sampling whose noise is a function of (seed, position, token id), by the Gumbel-max trick.

A position's token therefore does not depend on how the position was reached. A drafter that uses
the same noise agrees with the target often, but less often than `RejectionSampling` keeps a draft.
"""

from typing import Any, Self

import numpy as np
from flax import struct

from fnx.errors import check_integer, check_number

_LARGEST_FLOAT = 1e30


class Sampling(struct.PyTreeNode):
  """Settings for each batch row. They are data, so changing them compiles nothing."""

  temperature: Any  # [B]; 0 is greedy
  top_k: Any  # [B]; 0 is off
  top_p: Any  # [B]; 1 is off
  min_p: Any  # [B]; 0 is off
  presence_penalty: Any  # [B]
  seed: Any  # [B, 2], the high and low words

  @classmethod
  def of(
    cls,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    presence_penalty: float = 0.0,
    seed: int = 0,
  ) -> Self:
    """Checked settings for one row."""
    check_number("temperature", temperature, 0, _LARGEST_FLOAT)
    check_integer("top_k", top_k, 0, 2**31 - 1)
    check_number("top_p", top_p, 0, 1)
    check_number("min_p", min_p, 0, 1)
    check_number("presence_penalty", presence_penalty, -_LARGEST_FLOAT, _LARGEST_FLOAT)
    check_integer("seed", seed, 0, 2**64 - 1)
    return cls(
      temperature=np.array([temperature], np.float32),
      top_k=np.array([top_k], np.int32),
      top_p=np.array([top_p], np.float32),
      min_p=np.array([min_p], np.float32),
      presence_penalty=np.array([presence_penalty], np.float32),
      seed=np.array([divmod(int(seed), 2**32)], np.uint32),
    )
