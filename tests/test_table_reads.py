"""The row cache, the workers, and reads that fail."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx import FnxError
from fnx.ple import Counters, TableOptions, rank_rows, reader
from fnx.ple.row_cache import RowCache
from fnx.ple.workers import Workers
from fnx.weights import read_table
from tests.support import assert_same_bits, some_tokens
from tests.tables import CONFIG, ROWS, assert_balanced, expected_rows, write_table

TOKENS = some_tokens(120)


def threads(name):
  return [thread for thread in threading.enumerate() if thread.name.startswith(name)]


@given(st.lists(st.sets(st.integers(0, 99), min_size=1), max_size=8), st.integers(160, 2000))
def test_the_cache_stays_in_its_budget_and_returns_only_right_rows(batches, budget):
  records, cache = np.arange(400).astype(np.uint8).reshape(100, 4), RowCache(budget, 100, 4)
  assert 0 < cache.nbytes <= budget
  for batch in batches:
    ids = np.array(list(batch))
    cache.add(ids, records[ids])
    found, held = cache.find(np.arange(100))
    np.testing.assert_array_equal(held, records[found])
    assert ids[-1] in found and len(set(found)) == len(found)


def test_the_cache_drops_the_least_recently_used():
  cache, record = RowCache(160, 100, 4), np.zeros((1, 4), np.uint8)
  for row in range(9):
    cache.add(np.array([row]), record)
    cache.find(np.array([0]))
  assert cache.find(np.arange(9))[0].tolist() == [0, *range(2, 9)]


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


def test_quick_parts_start_no_thread_and_slow_ones_fan_out_to_parked_threads():
  workers, meeting = Workers(2, "fan"), threading.Barrier(3, timeout=20)

  def part(index):
    if index:
      meeting.wait()
    return threading.current_thread()

  assert workers.map(str, 9, patience=60) == list("012345678") and not threads("fan")
  first, second = (set(workers.map(part, 4, patience=-1)) for _ in range(2))
  assert first == second == {threading.current_thread(), *threads("fan")}
  workers.close()
  assert len(first) == 3 and not threads("fan")


def test_the_error_raised_is_that_of_the_first_part_even_if_it_fails_last():
  workers, later_failed = Workers(2, "order"), threading.Event()

  def part(index):
    if index == 1:
      later_failed.wait(20)
    elif index == 3:
      later_failed.set()
    if index % 2:
      raise ValueError(f"part {index}")

  with pytest.raises(ValueError, match="part 1"):
    workers.map(part, 6, patience=-1)
  assert later_failed.is_set() and workers.map(str, 3, patience=-1) == ["0", "1", "2"]
  workers.close()


def test_threads_that_gather_at_once_get_right_rows_and_their_own_counts(tmp_path, monkeypatch):
  monkeypatch.setattr(reader, "_WARM_READ_S", -1)
  values, options = (
    write_table(tmp_path, "affine4"),
    TableOptions(cache_bytes=9000, read_ahead=False, native=False),
  )

  def gather(seed):
    counters, tokens = Counters(), some_tokens(10 + seed, seed % 5)
    assert_same_bits(table.gather(tokens, counters), expected_rows(values, tokens))
    assert_balanced(counters)
    return counters.ngram_rows

  others = set(threads("fnx-read"))
  with read_table(tmp_path, table_options=options) as table, ThreadPoolExecutor(4) as pool:
    assert list(pool.map(gather, range(40))) == [6 * (8 + seed) for seed in range(40)]
    assert set(threads("fnx-read")) - others
  assert not set(threads("fnx-read")) - others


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
