"""Drafts by expected gain: the host's choice of what each call of the device verifies.

It follows timings, and so may only change how many rounds the same tokens take.
"""

from fnx.gain.chooser import Choice, Chooser, window_for
from fnx.gain.repeats import Repeats

__all__ = ["Choice", "Chooser", "Repeats", "window_for"]
