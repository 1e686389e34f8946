"""The reference decoder: NumPy, float64, one token at a time. It shares no code with the model."""

from fnx.reference.decoder import ReferenceDecoder
from fnx.reference.sampling import reference_draw

__all__ = ["ReferenceDecoder", "reference_draw"]
