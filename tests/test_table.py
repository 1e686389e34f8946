import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx import FnxError
from fnx.ple import Counters, HostGather, Table, ngram_hashes
from tests.support import TINY, tiny

EOS = TINY.eos_token_id
(HASH,) = ngram_hashes(TINY)
token_lists = st.lists(st.sampled_from([0, 1, EOS, 66]), min_size=1, max_size=12)


def numbered_table():
  """Row i holds i, in shards of uneven size."""
  rows, width = HASH.table_shape
  return Table(TINY, [np.split(np.arange(rows)[:, None] * np.ones(width), [1, 90, 90, 200])])


def test_the_hash_has_the_published_constants():
  published = tiny(
    vocab_size=248_320,
    heads_per_ngram=8,
    ple_embed_dim=2560,
    ngram_vocab_size_base=20_000_000,
    make_ngram_vocab_size_divisible_by=128,
  )
  (hash_,) = ngram_hashes(published)
  assert hash_.multipliers.tolist() == [23703573157769, 20109073645365, 8052911324071]
  assert hash_.sizes[[0, -1]].tolist() == [20_000_003, 20_000_171]
  assert hash_.table_shape == (320_001_536, 160)
  mixed = 248_319 * 23703573157769 ^ 248_318 * 20109073645365 ^ 7 * 8052911324071
  assert hash_.row_ids([7, 248_318, 248_319])[0, -1] == 300_001_275 + mixed % 20_000_171


@given(token_lists, token_lists)
def test_an_end_of_text_token_cuts_the_history(before, after):
  joined = HASH.row_ids([EOS, EOS, *before, EOS, *after])
  np.testing.assert_array_equal(joined[-len(after) :], HASH.row_ids([EOS, EOS, *after]))


@given(token_lists)
def test_each_head_reads_the_row_that_its_id_names(tokens):
  counters, ids = Counters(), HASH.row_ids([EOS, EOS, *tokens])
  rows = numbered_table().gather(np.array([EOS, EOS, *tokens]), counters)
  np.testing.assert_array_equal(rows[:, 0], np.repeat(ids, 3, axis=1))
  assert ((ids >= HASH.offsets) & (ids < HASH.offsets + HASH.sizes)).all()
  distinct = len(set(ids.ravel()))
  assert counters == Counters(ids.size, ids.size - distinct, 0, distinct)


def test_padding_reads_no_rows_and_batch_rows_keep_their_own_history():
  gather, tokens = HostGather(numbered_table()), np.array([[1, 2, 9, -1], [3, 4, 9, 8], [0] * 4])
  rows, succeeded = jax.jit(gather)(tokens, np.array([1, 2, 0]))
  assert succeeded.all()
  np.testing.assert_array_equal(rows[0, :1], gather.table.gather(tokens[0, :3]))
  np.testing.assert_array_equal(rows[1], gather.table.gather(tokens[1]))
  assert [gather.counters[row].ngram_rows for row in range(3)] == [6, 12, 0]


def test_shards_that_do_not_make_up_the_table_are_refused():
  with pytest.raises(FnxError, match="must make up"):
    Table(TINY, [numbered_table().shards[0][1:]])
