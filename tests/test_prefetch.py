"""Hints and claims. A table with no cache records every token whose rows it reads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx.ple import Prefetcher, Table, TableOptions
from tests.support import TINY, assert_same_bits, some_tokens, tiny_weights
from tests.tables import assert_balanced

TOKENS, HEADS = some_tokens(2 + 2048), TINY.ngram_heads


class Recorder(Table):
  def __init__(self):
    super().__init__(TINY, tiny_weights().table.stored, TableOptions(cache_bytes=0))
    self.read = []

  def gather(self, tokens, counters=None):
    rows = super().gather(tokens, counters)
    self.read.append(len(rows))
    return rows


def hinted(hint):
  """A prefetcher whose background gather has ended."""
  prefetcher = Prefetcher(Recorder())
  prefetcher.hint(hint)
  prefetcher.table.close()
  return prefetcher


def claim(prefetcher, tokens):
  assert_same_bits(prefetcher.gather(tokens), tiny_weights().table.gather(tokens))


def changed(tokens, at):
  return np.where(np.arange(len(tokens)) == at, (tokens + 1) % 60, tokens)


@pytest.mark.parametrize(
  ("hint", "read", "unused"),
  [
    pytest.param(TOKENS[:42], [40], 0, id="exact"),
    pytest.param(TOKENS[:27], [25, 15], 0, id="shorter"),
    pytest.param(TOKENS[:62], [60], 20, id="longer"),
    pytest.param(changed(TOKENS[:42], 12), [40, 30], 30, id="diverging"),
    pytest.param(changed(TOKENS[:42], 0), [40, 40], 40, id="another history"),
  ],
)
def test_a_step_claims_the_common_prefix_and_reads_only_the_rest(hint, read, unused):
  prefetcher = hinted(hint)
  claim(prefetcher, TOKENS[:42])
  prefetcher.close()
  counters = prefetcher.counters
  assert (prefetcher.table.read, counters.ngram_prefetch_unused) == (read, unused * HEADS)
  assert counters.ngram_rows == sum(read) * HEADS


def test_a_step_cut_from_2048_to_512_tokens_reads_no_row_twice():
  prefetcher = hinted(TOKENS)
  for start in range(0, 2048, 512):
    prefetcher.hint(TOKENS[start : start + 1026])
    claim(prefetcher, TOKENS[start : start + 514])
  prefetcher.close()
  assert (prefetcher.table.read, prefetcher.counters.ngram_prefetch_unused) == ([2048], 0)
  assert prefetcher.counters.ngram_rows == 2048 * HEADS


def test_a_placeholder_in_a_hint_fails_only_a_step_that_holds_it():
  hint = np.array([*TOKENS[:12], -1])
  claim(hinted(hint), TOKENS[:20])
  with pytest.raises(ValueError, match="token id -1"):
    hinted(hint).gather(hint)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(1, 2), min_size=1, max_size=6))))
def test_any_order_of_hints_and_steps_gives_right_rows_and_balanced_books(moves):
  prefetcher, history, used = Prefetcher(Recorder()), [5, 5], 0
  for is_step, tokens in moves:
    if is_step:
      claim(prefetcher, np.array(history + tokens))
      history, used = (history + tokens)[-2:], used + len(tokens)
    else:
      prefetcher.hint(np.array(history + tokens))
  prefetcher.close()
  counters = prefetcher.counters
  assert_balanced(counters)
  assert counters.ngram_rows == sum(prefetcher.table.read) * HEADS
  assert counters.ngram_rows == used * HEADS + counters.ngram_prefetch_unused
