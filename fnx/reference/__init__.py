"""The reference decoder: NumPy, float64, one token at a time. It shares no code with the model."""

from fnx.reference.decoder import ReferenceDecoder
from fnx.reference.sampling import reference_draw
from fnx.reference.vision import ReferenceTower

__all__ = ["ReferenceDecoder", "ReferenceTower", "reference_draw"]
