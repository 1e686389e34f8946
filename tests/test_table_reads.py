"""The row cache, and reads that fail."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fnx import FnxError
from fnx.ple import Counters, TableOptions, rank_rows
from fnx.ple.native.gather import is_available
from fnx.weights import read_table
from tests.support import assert_same_bits, some_tokens
from tests.tables import CONFIG, ROWS, WIDTH, assert_balanced, expected_rows, write_table

TOKENS = some_tokens(120)
needs_the_cache = pytest.mark.skipif(not is_available(), reason="needs a C++ compiler")


@needs_the_cache
def test_the_cache_keeps_to_its_budget_and_drops_the_least_recently_used(tmp_path):
  write_table(tmp_path, "bf16")
  one_set = 8 * (2 * WIDTH + 16)
  table = read_table(tmp_path, table_options=TableOptions(cache_bytes=2 * one_set - 1))

  def hits(*ids):
    table.records(list(ids), counters := Counters())
    return counters.ngram_cache_hits

  assert [(hits(row), hits(0)) for row in range(9)] == [(0, 1)] * 9
  assert (hits(0, *range(2, 9)), hits(1)) == (8, 0)


@needs_the_cache
def test_duplicates_come_first_then_the_cache_then_the_disk(tmp_path):
  write_table(tmp_path, "bf16")
  table, counters = read_table(tmp_path), Counters()
  table.records([7, 900])
  table.records([7, 7, 7, 900, 300, 300], counters)
  assert counters.ngram_pages in (1, 2)
  assert counters == Counters(6, 3, 2, 1, counters.ngram_pages)
  for ids, cause in (([-1], "not -1"), ([ROWS], f"not {ROWS}"), ([0.5], "integers")):
    with pytest.raises(FnxError, match=cause):
      table.records(ids)


@needs_the_cache
def test_seeding_keeps_the_hottest_rows_and_charges_no_request(tmp_path):
  write_table(tmp_path, "bf16")
  ranked = rank_rows(CONFIG, [np.tile([1, 2], 30), TOKENS])
  np.save(tmp_path / "ngram-hotness.npy", ranked)
  table, counters = read_table(tmp_path, table_options=TableOptions(cache_bytes=4000)), Counters()
  table.gather(np.array([1, 2, 1, 2]), counters)
  assert counters == Counters(12, 0, 12, 0)
  table.records(ranked[-5:], counters)
  assert counters.ngram_disk_reads == 5


@pytest.mark.parametrize("ids", [np.array([ROWS]), np.ones(3), np.array([{}])])
def test_a_bad_hotness_file_is_an_error_only_if_it_was_asked_for(ids, tmp_path, caplog):
  write_table(tmp_path, "bf16")
  np.save(path := tmp_path / "ngram-hotness.npy", ids)
  read_table(tmp_path)
  assert "starts empty" in caplog.text
  with pytest.raises(FnxError, match=path.name):
    read_table(tmp_path, table_options=TableOptions(hotness=path))


def test_threads_that_gather_at_once_get_right_rows_and_their_own_counts(tmp_path):
  values, options = write_table(tmp_path, "affine4"), TableOptions(cache_bytes=9000)

  def gather(seed):
    counters, tokens = Counters(), some_tokens(10 + seed, seed % 5)
    assert_same_bits(table.gather(tokens, counters), expected_rows(values, tokens))
    assert_balanced(counters)
    return counters.ngram_rows

  with read_table(tmp_path, table_options=options) as table, ThreadPoolExecutor(4) as pool:
    assert list(pool.map(gather, range(40))) == [6 * (8 + seed) for seed in range(40)]


@pytest.mark.parametrize("prewarm", [False, True])
@pytest.mark.parametrize("change", ["emptied", "one byte shorter", "rewritten"])
def test_a_file_that_changes_while_open_gives_an_error_and_no_rows(change, prewarm, tmp_path):
  write_table(tmp_path, "bf16")
  os.utime(path := tmp_path / "part2.safetensors", (0, 0))
  table, counters = read_table(tmp_path, table_options=TableOptions(prewarm=prewarm)), Counters()
  size = path.stat().st_size
  if change == "rewritten":
    path.write_bytes(bytes(size))
  else:
    os.truncate(path, 0 if change == "emptied" else size - 1)
  with pytest.raises(FnxError, match=r"part2.safetensors (is cut off|was cut|was changed)"):
    table.gather(TOKENS, counters)
  assert counters == Counters()


def test_a_read_error_names_its_file_and_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
  def broken(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))

  values, table = write_table(tmp_path, "fp8"), read_table(tmp_path).with_options(native=False)
  with monkeypatch.context() as patch:
    patch.setattr(os, "pread", broken)
    with pytest.raises(FnxError, match=r"part0.safetensors cannot be read at byte \d+: Input"):
      table.gather(TOKENS)
  assert_same_bits(table.gather(TOKENS), expected_rows(values, TOKENS))
