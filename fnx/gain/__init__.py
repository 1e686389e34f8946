"""Drafts by expected gain: which of them each round verifies, and what makes them cheap.

The host chooses by timings, and so may only change how many rounds the same tokens take. Begin at
`chooser.py`. `offers.py` carries its choice out on the device.
"""

from fnx.gain.chooser import Choice, Chooser, depth_of_copies
from fnx.gain.offers import Noted, Offer, offered_round
from fnx.gain.repeats import Repeats

__all__ = ["Choice", "Chooser", "Noted", "Offer", "Repeats", "depth_of_copies", "offered_round"]
