"""Training a Flash-Next from scratch on a folder of text."""

from fnx.train.corpus import held_out_documents
from fnx.train.recipe import Recipe, standard_library
from fnx.train.run import train
from fnx.train.tuning import tune

__all__ = ["Recipe", "held_out_documents", "standard_library", "train", "tune"]
