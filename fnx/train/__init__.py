"""Training from scratch, fine-tuning, and log-probabilities with gradients."""

from fnx.train.corpus import held_out_documents
from fnx.train.logprobs import token_logprobs
from fnx.train.recipe import Recipe, standard_library
from fnx.train.run import train
from fnx.train.tuning import tune

__all__ = ["Recipe", "held_out_documents", "standard_library", "token_logprobs", "train", "tune"]
