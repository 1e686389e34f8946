"""Drafts by expected gain: the host's choice of what each call of the device verifies.

It follows timings, and so may only change how many rounds the same tokens take.
"""

from fnx.gain.chooser import Choice, Chooser, depth_of_copies
from fnx.gain.repeats import Repeats

__all__ = ["Choice", "Chooser", "Repeats", "depth_of_copies"]
