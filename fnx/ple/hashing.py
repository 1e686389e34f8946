"""From tokens to table rows. The products need 64 bits, so this runs in NumPy, outside JAX."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError

_WORD = 2**64
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_LAYER_STRIDE = 10007
_SIEVED_AT_ONCE = 2**15
# The config's fields that decide which rows a token reads, and their shape.
HASH_SETTINGS = (
  *("vocab_size", "eos_token_id", "seed", "ngram_size", "heads_per_ngram"),
  *("ngram_vocab_size_base", "ple_layer_ids", "ple_embed_dim"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class NgramHash:
  """One PLE layer's hash. Each head owns a range of rows whose size is a prime of its own."""

  config: Config
  multipliers: np.ndarray  # [ngram_size], for the token itself, the one before it, and so on
  sizes: np.ndarray  # [heads], the 2-gram heads first

  @property
  def offsets(self) -> np.ndarray:
    return np.cumsum(self.sizes) - self.sizes

  @property
  def table_shape(self) -> tuple[int, int]:
    """Rows, padding included, and values per row."""
    step = self.config.make_ngram_vocab_size_divisible_by
    return -(-int(self.sizes.sum()) // step) * step, self.config.ple_embed_dim // len(self.sizes)

  @property
  def row_counts(self) -> tuple[int, int]:
    """A stored table may leave out the padding, which no token reads."""
    return self.table_shape[0], int(self.sizes.sum())

  def is_like(self, other: "NgramHash") -> bool:
    pairs = (self.multipliers, other.multipliers), (self.sizes, other.sizes)
    return type(self) is type(other) and all(np.array_equal(*pair) for pair in pairs)

  def row_ids(self, tokens: np.ndarray) -> np.ndarray:
    """Maps tokens [..., ngram_size - 1 + T], history first, to row ids [..., T, heads].

    The history of a new sequence is `eos_token_id`, repeated.
    """
    config = self.config
    tokens = np.asarray(tokens, np.int64)
    outside = tokens[(tokens < 0) | (tokens >= config.vocab_size)]
    if outside.size:
      raise FnxError(f"token id {outside[0]} is outside the vocabulary of {config.vocab_size}")
    span = config.ngram_size - 1
    end = tokens.shape[-1]
    mixed = tokens[..., span:] * self.multipliers[0]
    cut_off = np.zeros(mixed.shape, bool)
    by_order = []
    for back in range(1, config.ngram_size):
      earlier = tokens[..., span - back : end - back]
      cut_off |= earlier == config.eos_token_id  # an n-gram never reaches into the last document
      mixed = mixed ^ np.where(cut_off, config.eos_token_id, earlier) * self.multipliers[back]
      by_order.append(mixed)
    by_head = np.repeat(np.stack(by_order, axis=-1), config.heads_per_ngram, axis=-1)
    return by_head % self.sizes + self.offsets


def with_blank_history(config: Config, tokens: np.ndarray) -> np.ndarray:
  """Puts the history of a new sequence before tokens [..., T]."""
  history = np.full((*tokens.shape[:-1], config.ngram_size - 1), config.eos_token_id)
  return np.concatenate([history, tokens], axis=-1)


def rows_read(config: Config, hashes: Sequence[NgramHash], tokens: np.ndarray) -> np.ndarray:
  """The ids [..., T, PLE layers, heads] that the tokens [..., T] of new sequences read."""
  started = with_blank_history(config, tokens)
  ids = np.empty((*tokens.shape, len(hashes), config.ngram_heads), np.int64)
  for layer, hash_ in enumerate(hashes):
    ids[..., layer, :] = hash_.row_ids(started)
  return ids


def ngram_hashes(config: Config) -> tuple[NgramHash, ...]:
  """The hash of each PLE layer, derived from the config alone."""
  primes = _primes_from(config.ngram_vocab_size_base)
  # Odd multipliers, small enough that a product with any token id fits in 63 bits.
  choices = max(1, (2**63 - 1) // config.vocab_size // 2)
  hashes = []
  for ordinal in range(len(config.ple_layer_ids)):
    draws = itertools.islice(
      _splitmix64(config.seed + _LAYER_STRIDE * ordinal, skip=1), config.ngram_size
    )
    multipliers = np.array([draw % choices * 2 + 1 for draw in draws], np.int64)
    sizes = np.fromiter(primes, np.int64, config.ngram_heads)
    hashes.append(NgramHash(config, multipliers, sizes))
  return tuple(hashes)


def _splitmix64(seed: int, skip: int) -> Iterator[int]:
  """The SplitMix64 generator's outputs, after the first `skip`."""
  for step in itertools.count(skip + 1):
    bits = (seed + step * _GOLDEN_GAMMA) % _WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
      bits = (bits ^ bits >> shift) * factor % _WORD
    yield bits ^ bits >> 31


def _primes_from(start: int) -> Iterator[int]:
  """A sieve, a window at a time."""
  for low in itertools.count(max(start, 2), _SIEVED_AT_ONCE):
    is_prime = np.ones(_SIEVED_AT_ONCE, bool)
    for divisor in range(2, math.isqrt(low + _SIEVED_AT_ONCE) + 1):
      is_prime[max(-low % divisor, divisor**2 - low) :: divisor] = False
    yield from (low + np.flatnonzero(is_prime)).tolist()
