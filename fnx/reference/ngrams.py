"""PLE, with its hash in Python's own integers."""

import math

import numpy as np

from fnx.config import Config
from fnx.reference.maths import Module, sigmoid


class PerLayerEmbedding:
  def __init__(self, module: Module, ordinal: int) -> None:
    self.module = module
    config = module.config
    self.multipliers = [_multiplier(config, ordinal, i) for i in range(config.ngram_size)]
    self.sizes = _primes(config, (ordinal + 1) * config.ngram_heads)[-config.ngram_heads :]
    self.document: list[int] = []  # the tokens since the last end-of-text
    self.inputs: list[np.ndarray] = []

  def step(self, streams: np.ndarray, token: int) -> np.ndarray:
    module = self.module
    config = self.module.config
    rows = np.concatenate([self._row(row) for row in self._row_ids(token)])
    keys = module.norm("norm_key", module.linear("key_proj", rows).reshape(streams.shape))
    match = (keys * module.norm("norm_query", streams)).sum(axis=1) / math.sqrt(config.hidden_size)
    gates = sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6)))
    gated = np.outer(gates, module.linear("value_proj", rows))
    self.inputs.append(module.norm("norm_conv", gated).ravel())
    local = module.convolve("conv1d", self.inputs, dilation=config.ngram_size)
    return streams + gated + local.reshape(streams.shape)

  def _row_ids(self, token: int) -> list[int]:
    config = self.module.config
    earlier = self.document[::-1][: config.ngram_size] + [config.eos_token_id] * config.ngram_size
    self.document = [] if token == config.eos_token_id else [*self.document, token]
    ids = []
    for head, size in enumerate(self.sizes):
      ngram = [token, *earlier[: 1 + head // config.heads_per_ngram]]
      mixed = 0
      for member, multiplier in zip(ngram, self.multipliers, strict=False):
        mixed ^= member * multiplier
      ids.append(sum(self.sizes[:head]) + mixed % size)
    return ids

  def _row(self, row: int) -> np.ndarray:
    table = self.module["ple_embedding.ngram_embedding"]
    shard = 0
    while row >= (rows := len(table.tensors[f"{table.prefix}shard_{shard}.weight"])):
      row = row - rows
      shard = shard + 1
    return table.tensor(f"shard_{shard}.weight", row)


def _multiplier(config: Config, ordinal: int, index: int) -> int:
  z = (config.seed + 10007 * ordinal + (index + 2) * 0x9E3779B97F4A7C15) % 2**64
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
  return 1 + 2 * ((z ^ (z >> 31)) % max(1, (2**63 - 1) // config.vocab_size // 2))


def _primes(config: Config, count: int) -> list[int]:
  found: list[int] = []
  number = max(2, config.ngram_vocab_size_base)
  while len(found) < count:
    if not any(number % factor == 0 for factor in range(2, int(number**0.5) + 1)):
      found.append(number)
    number += 1
  return found
