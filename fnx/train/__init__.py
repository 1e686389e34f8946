"""Training from scratch, fine-tuning, and log-probabilities with gradients."""

# ruff: noqa: F401 (what is not in `__all__` is for fnx's other packages)
from fnx.train.corpus import held_out_documents
from fnx.train.logprobs import token_logprobs
from fnx.train.recipe import Recipe, standard_library
from fnx.train.run import train
from fnx.train.tuning import tune

__all__ = ["Recipe", "token_logprobs", "train", "tune"]
