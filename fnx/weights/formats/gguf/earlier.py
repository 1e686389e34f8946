"""How earlier releases held GGUF's types, which the digests in their files still describe."""

from typing import Any

import numpy as np

from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.quantised import Quantised

KEPT_AS_BLOCKS = (
  *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
  *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
)


def as_held_earlier(values: Any) -> Any:
  """They rounded every other type to 8 bits. This serves only to recognise their digests."""
  if isinstance(values, BlockQuantised) and values.gguf_type not in KEPT_AS_BLOCKS:
    return Quantised.of(np.asarray(values), 8, 32).astype(values.dtype)
  return values


def earlier_log_rates(negated: np.ndarray) -> np.ndarray:
  """They took NumPy's logarithm for `A_log`, whose last bit depends on the processor."""
  return np.log(-negated)
