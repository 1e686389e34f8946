"""fnx's own memory: size classes, growth, and updates in place."""

from fnx.engine.prefix_cache import PrefixCache
from fnx.memory import Pool
from fnx.memory.size_classes import capacity_for, width_for
from tests.support import assert_same_bits, some_tokens, tiny_engine

HOT = {"temperature": 3.0, "chunk": 16, "stop_tokens": []}


def test_compilations_grow_with_the_logarithm_of_the_context():
  assert len({capacity_for(n) for n in range(1, 2**18, 97)}) == 9
  assert {width_for(n, 512) for n in range(1, 999)} == {16, 64, 256, 512}
  assert [width_for(n, 512) for n in (30, 512, 520, 2000, 9000)] == [16, 512, 64, 512, 512]


def test_a_cache_that_grows_in_mid_reply_changes_no_bit(monkeypatch):
  engine = tiny_engine()
  monkeypatch.setattr(engine, "prefixes", PrefixCache(2**30, 2048))

  def run(max_tokens, seed):
    engine.prefixes.clear()
    result = engine.generate(some_tokens(14), max_tokens, seed=seed, **HOT)
    return (result.tokens, result.drafted, result.accepted), list(engine.prefixes)[-1].arrays

  requests = [(19, 0), (20, 1), *((50, seed) for seed in range(4))]  # the first just fills 32 slots
  roomy, before = [run(*request) for request in requests], engine.compilations
  monkeypatch.setattr(
    "fnx.engine.request.capacity_for", lambda tokens: 32 if tokens <= 32 else 1024
  )
  monkeypatch.setattr("fnx.engine.request._HEADROOM", 0)
  for request, (outcome, arrays) in zip(requests, roomy, strict=True):
    if request == requests[-1]:  # as large arrays do
      monkeypatch.setattr("fnx.engine.slots._MOST_IN_NUMPY", 0)
    grown_outcome, grown = run(*request)
    assert grown_outcome == outcome
    for name in arrays:
      if not name.endswith("pooled") and "head" not in name:  # these hold slots past the length
        assert_same_bits(grown[name], arrays[name], name)
  assert engine.compilations == before + 3  # start, prefill and round


def test_a_recorded_run_allocates_each_cache_once_however_many_steps_it_takes():
  engine = tiny_engine()
  with engine.record_memory() as trace:
    engine.generate(some_tokens(50), 10, **HOT)
  config = engine.config
  cache = 1024 * config.num_key_value_heads * config.head_dim * 4
  assert trace.events.count(("alloc", cache)) == 4  # keys and values, of the trunk and the head
  curve = trace.replay(pool := Pool("pow2"))
  assert [tokens for tokens, _ in curve[:3]] == [0, 16, 32] and curve[-1][0] == 59
  assert pool.peak > 4 * cache > pool.live
