"""Checkpoints on disk, into one parameter tree and back."""

from fnx.weights.presets import PRESETS
from fnx.weights.store import read, read_table, save
from fnx.weights.synthetic import random_weights
from fnx.weights.tree import Weights

__all__ = ["PRESETS", "Weights", "random_weights", "read", "read_table", "save"]
