import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx import FnxError
from fnx.memory import Miss, OutOfMemory, Pool, StaleGraph, Trace, prefill_trace
from fnx.weights import PRESETS
from tests.support import FIXTURES

MIB = 2**20
policies = st.sampled_from(["best_fit", "pow2", "pow2_always", "free_superseded"])


def with_idle(policy, *sizes, **settings):
  """A pool whose idle blocks have exactly these sizes."""
  pool = Pool(policy, **settings)
  real, pool._policy = pool._policy, lambda nbytes, _: nbytes
  for block in [pool.alloc(size) for size in sizes]:
    pool.release(block)
  pool._policy = real
  return pool


def test_a_hit_hands_over_whole_the_block_with_the_least_surplus():
  pool = with_idle("best_fit", 900, 500, 300, 700)
  assert [pool.alloc(n).nbytes for n in (301, 700, 1, 1)] == [500, 700, 300, 900]
  assert (pool.reserved, pool.live, pool.stranded) == (2400, 2400, 0)


@pytest.mark.parametrize(
  ("policy", "idle", "request_", "reserved"),
  [
    ("best_fit", [], 1000, 1280),
    ("best_fit", [], 975, 1024),
    ("best_fit", [9 * MIB], 10 * MIB, 11_010_048),
    ("pow2", [], 10 * MIB, 11_010_048),
    ("pow2", [MIB, 7_864_320], 10 * MIB, 16 * MIB),
    ("pow2", [7_864_319], 10 * MIB, 11_010_048),
    ("pow2", [4 * MIB - 1], 4 * MIB, 4_404_224),
    ("pow2", [4 * MIB], 4 * MIB + 1, 8 * MIB),
    ("pow2", [7 * MIB], 8 * MIB, 8 * MIB),
    ("pow2_always", [], 1025, 2048),
    (lambda nbytes, idle: nbytes + sum(idle), [3, 4], 10, 17),
  ],
)
def test_what_a_miss_reserves(policy, idle, request_, reserved):
  assert with_idle(policy, *idle).alloc(request_).nbytes == reserved


def test_the_growth_factor_is_a_setting():
  pool = Pool("pow2_always", growth=3)
  assert [pool.alloc(n).nbytes for n in (1, 243, 244)] == [1, 243, 729]


def test_one_idle_block_more_than_256_is_freed():
  pool = with_idle("best_fit", *range(1, 258))
  assert (pool.stranded, pool.peak) == (sum(range(257)), sum(range(258)))


def test_at_the_limit_idle_blocks_go_and_the_request_is_not_rounded():
  pool = with_idle("pow2_always", 100, 200, limit=1000)
  assert (pool.alloc(600).nbytes, pool.reserved) == (600, 600)
  with pytest.raises(OutOfMemory, match="401 bytes"):
    pool.alloc(401)
  assert (pool.alloc(400).nbytes, pool.peak) == (400, 1000)


@pytest.mark.parametrize("policy", ["best_fit", "pow2", "free_superseded"])
def test_only_a_graph_whose_block_was_freed_fails_to_replay(policy):
  pool = Pool(policy)
  with pool.capture() as graph:
    pool.release(pool.alloc(8 * MIB))
  graph.replay()
  pool.alloc(9 * MIB)
  if policy == "free_superseded":
    with pytest.raises(StaleGraph, match="was freed"):
      graph.replay()
  else:
    graph.replay()


@given(policies, st.none() | st.integers(0, 2**27), st.lists(st.integers(-9, 2**25) | st.just(0)))
def test_live_blocks_never_overlap_and_the_books_balance(policy, limit, moves):
  pool, live, peak = Pool(policy, limit), [], 0
  for move in moves:
    if move > 0:
      try:
        live.append(pool.alloc(move))
        assert live[-1].nbytes >= move
      except OutOfMemory:
        assert pool.live + move > limit
    elif live:
      pool.release(block := live.pop(move % len(live)))
      with pytest.raises(FnxError, match="released already"):
        pool.release(block)
    spans = sorted((block.address, block.address + block.nbytes) for block in live)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    assert pool.live == sum(block.nbytes for block in live)
    assert pool.stranded == sum(size for size, _ in pool._idle) == pool.reserved - pool.live
    peak = max(peak, pool.reserved)
    assert pool.peak == peak and (limit is None or peak <= limit)


def test_a_stale_release_is_caught_after_the_block_was_lent_again():
  pool = Pool("best_fit")
  pool.release(first := pool.alloc(10))
  assert pool.alloc(10).address == first.address
  with pytest.raises(FnxError, match="released already"):
    pool.release(first)


@given(st.sampled_from(["pow2", "pow2_always"]), st.integers(1, 10), st.integers(MIB, 2 * MIB))
def test_a_growing_series_takes_logarithmically_many_blocks(policy, octaves, step):
  pool = Pool(policy)
  for nbytes in range(8 * MIB, 8 * MIB << octaves, step):
    pool.release(pool.alloc(nbytes))
  assert pool.misses <= octaves + 2


@pytest.mark.parametrize(
  ("make", "cause"),
  [
    (lambda: Pool("worst_fit"), "policy"),
    (lambda: Pool("pow2", growth=1), "growth"),
    (lambda: Pool("pow2").alloc(-1), "nbytes"),
    (lambda: Pool(lambda n, _: n - 1).alloc(5), "policy reserves"),
    (lambda: Pool(lambda n, _: Miss(n, [7])).alloc(5), "none is idle"),
    (lambda: prefill_trace(PRESETS["slice"], [5, 0], 4), "turn"),
  ],
)
def test_bad_settings_are_refused(make, cause):
  with pytest.raises(FnxError, match=cause):
    make()


@pytest.mark.parametrize(
  ("micro_batch", "before", "after"),
  [(4096, 7300, 1073), (8192, 5998, 1121), (12_288, 5452, 1298), (16_384, 4067, 1219)],
)
def test_the_seven_buffers_give_the_figures_of_an_outside_replay(micro_batch, before, after):
  trace = prefill_trace(PRESETS["slice"], 2**18, micro_batch)
  ends = [trace.replay(Pool(policy))[-1] for policy in ("best_fit", "pow2")]
  assert [(tokens, round(nbytes / MIB)) for tokens, nbytes in ends] == [
    (2**18, before),
    (2**18, after),
  ]


def test_a_trace_reads_back_and_the_first_format_still_opens(tmp_path):
  trace = prefill_trace(PRESETS["slice"], [9, 3], 8)
  trace.save(tmp_path / "trace.json")
  assert Trace.load(tmp_path / "trace.json") == trace
  assert Trace.load(FIXTURES / "memory_trace_v1.json") == trace


@pytest.mark.parametrize(
  ("text", "cause"),
  [
    ('{"events": []}', "not a memory trace"),
    ('{"fnx_memory_trace_version": 2, "events": []}', "format version 2"),
    ('{"fnx_memory_trace_version": 1, "events": [["release", 0]]}', "events.0"),
    ('{"fnx_memory_trace_version": 1, "events": [["alloc", 4], 7]}', "events.1"),
  ],
)
def test_a_damaged_trace_is_refused(text, cause, tmp_path):
  (tmp_path / "trace.json").write_text(text)
  with pytest.raises(FnxError, match=cause):
    Trace.load(tmp_path / "trace.json")
