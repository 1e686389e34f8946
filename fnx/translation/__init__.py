"""Turns a function that is written for one token in JAX into instructions for the kernels.

XLA would compile a loop for each use of the function, with bits that depend on the processor. That
also takes most of a deep model's compile time, and makes a GPU wait for the host at every token.
"""

from fnx.translation.instructions import Untranslatable
from fnx.translation.rewrites import fused_multiply_add
from fnx.translation.whole import Translated, translate

__all__ = ["Translated", "Untranslatable", "fused_multiply_add", "translate"]
