"""The table under the engine: prefetch in prefill, and each request's counters."""

import logging
import os
import threading

import pytest

import fnx
from fnx.engine.prefix_cache import PrefixCache
from fnx.ple import Table, TableOptions, pack
from fnx.weights import random_weights, read_table, save
from tests.support import (
  CPU_KERNELS_HERE,
  TINY,
  assert_same_bits,
  some_tokens,
  tiny,
  tiny_engine,
  tiny_weights,
)
from tests.tables import assert_balanced

PROMPT, HEADS = some_tokens(50), TINY.ngram_heads
HOT = {"max_tokens": 20, "temperature": 3.0, "stop_tokens": []}


@pytest.fixture
def engine():
  yield tiny_engine()
  tiny_engine().use_table(tiny_weights().table)


class Watched(Table):
  """Notes the size of each gather, and whether it ran in the background."""

  def __init__(self, prefetch="across"):
    super().__init__(TINY, tiny_weights().table.stored, TableOptions(prefetch=prefetch))
    self.gathers = []

  def gather(self, tokens, counters=None):
    ahead = threading.current_thread().name.startswith("fnx-hint")
    self.gathers.append((len(tokens) - 2, ahead))
    return super().gather(tokens, counters)


@pytest.mark.parametrize(
  ("mode", "begun"),
  [("off", [0, 1, 2, 3]), ("to_frontier", [1, 2, 2, 4]), ("across", [1, 2, 3, 4])],
)
def test_hints_look_past_a_frontier(mode, begun, engine, monkeypatch):
  """Pieces end at 16, 20, 36, 40 and 50, and frontiers lie at 20 and 40."""
  expected = engine.generate(PROMPT, chunk=16, **HOT)
  monkeypatch.setattr(engine, "prefixes", PrefixCache(2**30, grid=20))
  engine.use_table(table := Watched(mode))
  batch, seen = engine.batch(1, chunk=16), []
  ticket = batch.submit(PROMPT, **HOT)
  for _ in begun:
    table.close()  # waits for the background
    seen.append(len(table.gathers))
    batch.step()
  result = ticket.result()
  assert seen == begun and [size for size, _ in table.gathers[:5]] == [16, 4, 16, 4, 10]
  assert all(ahead for _, ahead in table.gathers[:5]) == (mode == "across")
  assert (result.tokens, result.ngram_rows) == (expected.tokens, expected.ngram_rows)
  assert result.ngram_prefetch_unused == 0


def test_a_repeated_request_is_all_hits_and_each_is_logged_once(engine, tmp_path, caplog):
  save(tiny_weights(), tmp_path)
  pack(read_table(tmp_path), tmp_path / "rows", pad=True)
  expected = engine.generate(PROMPT, chunk=16, **HOT).tokens, engine.score(PROMPT, chunk=7)
  engine.use_table(read_table(tmp_path, table_file=tmp_path / "rows"))
  with caplog.at_level(logging.INFO, "fnx"):
    first, second = (engine.generate(PROMPT, chunk=16, **HOT) for _ in range(2))
  assert first.tokens == second.tokens == expected[0]
  assert_same_bits(engine.score(PROMPT, chunk=7), expected[1])
  assert first.ngram_disk_reads >= first.ngram_pages > 0 < first.ngram_blocked_s
  assert (second.ngram_rows, second.ngram_disk_reads, second.ngram_pages) == (
    first.ngram_rows,
    0,
    0,
  )
  for result, line in zip((first, second), caplog.messages, strict=True):
    assert_balanced(result)
    assert f"ngram_cache_hits={result.ngram_cache_hits} " in line


def test_a_cancelled_request_owns_its_unused_prefetch_and_no_other_does(engine):
  engine.use_table(table := Watched())
  batch = engine.batch(2, chunk=16)
  doomed, other = batch.submit(PROMPT, **HOT), batch.submit(PROMPT[::-1], **HOT)
  batch.step()
  table.close()
  doomed.cancel()
  doomed, other = doomed.result(), other.result()
  assert (doomed.ngram_rows, doomed.ngram_prefetch_unused) == (32 * HEADS, 16 * HEADS)
  assert other.ngram_rows == HEADS * (50 + other.rounds + other.drafted)
  assert doomed.ngram_rows + other.ngram_rows == HEADS * sum(size for size, _ in table.gathers)


def test_a_long_queue_prefetches_only_for_those_next_in_line(engine):
  engine.use_table(table := Watched())
  batch = engine.batch(2, chunk=16)
  for _ in range(9):
    batch.submit(PROMPT)
  table.close()
  assert table.gathers == [(16, True)] * 2


@pytest.mark.parametrize("steps", [1, 5], ids=["in prefill", "in decoding"])
def test_a_file_that_shrinks_fails_the_running_request(steps, engine, tmp_path, monkeypatch):
  monkeypatch.setattr("fnx.engine.rounds._CALL_S", 1e-9)  # or the reply is done before the cut
  save(tiny_weights(), tmp_path)
  engine.use_table(read_table(tmp_path, table_options=TableOptions(cache_bytes=0)))
  batch = engine.batch(1, chunk=16)
  ticket = batch.submit(PROMPT, **HOT)
  for _ in range(steps):
    batch.step()
  os.truncate(next(tmp_path.glob("*.safetensors")), 100)
  with pytest.raises(fnx.FnxError, match=r"table could not be read: .*safetensors (is|was) cut"):
    ticket.result()
  assert_balanced(ticket.counters)


class Late(Table):
  """Like a cold table, it makes every other step wait. One of those waits may fail."""

  def __init__(self, failing=None):
    super().__init__(TINY, tiny_weights().table.stored, TableOptions())
    self.begun, self.waits, self.failing = 0, 0, failing

  def _begin(self, tokens, counters):
    def wait():
      self.waits += 1
      if self.waits == self.failing:
        raise OSError("the disk is gone")
      return self.gather(tokens, counters)

    self.begun += 1
    return wait if self.begun % 2 else self.gather(tokens, counters)


@pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the kernels")
def test_rows_that_are_waited_for_at_the_ple_layer_change_nothing_and_may_fail_alone(engine):
  def both(table):
    engine.use_table(table)
    batch = engine.batch(2, chunk=16)
    return [batch.submit(prompt, **HOT) for prompt in (PROMPT, PROMPT[::-1])]

  def outcome(ticket):
    try:
      return ticket.result().tokens, ticket.result().ngram_rows
    except fnx.FnxError as error:
      return str(error)

  expected = list(map(outcome, both(tiny_weights().table)))
  assert list(map(outcome, both(table := Late()))) == expected
  assert table.waits == (table.begun + 1) // 2 > 3
  (failed,) = [x for x in map(outcome, both(Late(failing=3))) if x not in expected]
  assert "the disk is gone" in failed


def test_another_models_table_is_refused(engine):
  with pytest.raises(fnx.FnxError, match="another hash"):
    engine.use_table(random_weights(tiny(seed=1)).table)
