import dataclasses
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnx
from fnx.engine.prefix_cache import PrefixCache
from fnx.ple import Table
from fnx.prefixes import files as prefixes
from fnx.prefixes.prefix import Prefix, frontiers
from fnx.weights import read
from tests.pictures import noise
from tests.support import (
  CPU_KERNELS_HERE,
  FIXTURES,
  TINY,
  assert_same_bits,
  largest_data_file,
  some_tokens,
  spoil,
  tiny_engine,
  tiny_weights,
)

PROMPT = some_tokens(50)
HOT = {"max_tokens": 25, "temperature": 3.0, "chunk": 16, "stop_tokens": []}


@pytest.fixture
def engine(monkeypatch):
  monkeypatch.setattr(tiny_engine(), "prefixes", PrefixCache(budget=2**30, grid=10))
  return tiny_engine()


def run(engine, prompt, **changes):
  """The result, and the logits that the reply ended on."""
  result = engine.generate(prompt, **{**HOT, **changes})
  return result, list(engine.prefixes)[-1].arrays["logits"]


def assert_resumes(engine, prompt, cached, **changes):
  warm, warm_logits = run(engine, prompt, **changes)
  engine.prefixes.clear()
  cold, cold_logits = run(engine, prompt, **changes)
  assert (warm.prompt_tokens, warm.cached_tokens) == (len(prompt), cached)
  assert (warm.prefilled_tokens, cold.cached_tokens) == (len(prompt) - cached, 0)
  assert (warm.tokens, warm.drafted, warm.accepted) == (cold.tokens, cold.drafted, cold.accepted)
  assert warm.ngram_rows == cold.ngram_rows - cached * TINY.ngram_heads
  assert_same_bits(warm_logits, cold_logits)


@pytest.mark.parametrize(
  ("length", "reused", "expected"),
  [
    (2048, 0, [2048]),
    (2176, 0, [2176]),
    (2177, 0, [2048, 2177]),
    (9000, 0, [2048, 4096, 6144, 8192, 9000]),
    (9000, 2049, [6144, 8192, 9000]),
    (21000, 0, [4096, 10240, 14336, 20480, 21000]),
    (9000, 9000, []),
  ],
)
def test_the_default_plan_of_frontiers(length, reused, expected):
  assert frontiers(length, reused, 2048) == expected


def test_state_is_saved_at_the_frontiers_the_prompt_and_the_end_of_the_reply(engine):
  run(engine, PROMPT)
  assert [len(entry.tokens) for entry in engine.prefixes] == [10, 20, 30, 40, 50, 74]


@pytest.mark.parametrize(("shared", "cached"), [(9, 0), (10, 10), (37, 30), (50, 50)])
def test_a_request_that_shares_a_prefix_equals_a_cold_run(engine, shared, cached):
  run(engine, PROMPT)
  assert_resumes(engine, np.concatenate([PROMPT[:shared], some_tokens(7, seed=9)]), cached)


def test_a_repeated_prompt_needs_no_prefill_whatever_its_settings(engine):
  run(engine, PROMPT)
  assert_resumes(engine, PROMPT, 50, seed=5, presence_penalty=1.0)


def test_a_second_turn_after_a_stop_inside_accepted_drafts_equals_a_cold_run(engine):
  steps = []
  reply = engine.generate(PROMPT, **HOT, presence_penalty=100, on_tokens=steps.append).tokens
  stop = next(step[0] for step in steps if len(step) > 2)
  engine.prefixes.clear()
  first, _ = run(engine, PROMPT, presence_penalty=100, stop_tokens=[stop])
  turn = np.concatenate([PROMPT, reply[: reply.index(stop) + 3]])
  assert_resumes(engine, turn, 50 + len(first.tokens) - 1)


def test_a_reply_whose_drafts_cross_the_grid_leaves_no_rejected_draft_in_the_cache(engine):
  first, _ = run(engine, PROMPT[:18])
  assert first.accepted < first.drafted
  assert_resumes(engine, np.concatenate([PROMPT[:18], first.tokens[:15]]), 18)


def test_forks_of_one_prefix_into_used_slots_equal_their_fresh_runs(engine):
  settings = {name: value for name, value in HOT.items() if name != "chunk"}
  prompts = [PROMPT[::-1], PROMPT[:1], PROMPT[:33], PROMPT[:33], PROMPT[:41]]
  batch = engine.batch(2, chunk=16)
  tickets = [batch.submit(prompt, seed=i, **settings) for i, prompt in enumerate(prompts)]
  assert [ticket.result().cached_tokens for ticket in tickets] == [0, 0, 1, 33, 33]
  for seed, (prompt, ticket) in enumerate(zip(prompts, tickets, strict=True)):
    engine.prefixes.clear()
    fresh, forked = run(engine, prompt, seed=seed)[0], ticket.result()
    assert (forked.tokens, forked.accepted) == (fresh.tokens, fresh.accepted)


def test_serial_decoding_can_use_a_drafted_prefix_but_not_the_other_way_round(engine):
  run(engine, PROMPT)
  assert_resumes(engine, PROMPT, 50, depth=0)
  assert_resumes(engine, PROMPT, 0)


def test_the_budget_drops_the_least_recently_used():
  cache = PrefixCache(budget=250, grid=8)
  entries = [Prefix(np.int32([i]), "mtp", {"x": np.zeros(96, np.uint8)}) for i in range(3)]
  cache.add(entries[0])
  cache.add(entries[1])
  assert cache.longest(np.int32([0, 7]), "mtp") is entries[0]
  cache.add(entries[2])
  cache.add(Prefix(np.int32([9]), "mtp", {"x": np.zeros(999, np.uint8)}))
  assert (list(cache), cache.nbytes) == ([entries[0], entries[2]], 200)


def test_a_reopened_cache_resumes_without_computing_anything(engine, tmp_path, monkeypatch):
  run(engine, PROMPT)
  engine.save_prefixes(tmp_path)
  engine.prefixes.clear()
  with monkeypatch.context() as patch:
    patch.setattr(engine, "generate", None)
    engine.load_prefixes(tmp_path)
  assert_resumes(engine, PROMPT[:45], 40)


def test_entries_of_other_numerics_are_rebuilt_from_their_tokens(engine, tmp_path, monkeypatch):
  run(engine, PROMPT)
  for entry in engine.prefixes:
    entry.arrays["state-layers-0-mixer-memory"][:] = 7
  with monkeypatch.context() as patch:
    patch.setattr(type(engine._programs.backend), "arithmetic", 99)
    engine.save_prefixes(tmp_path)
  engine.prefixes.clear()
  engine.load_prefixes(tmp_path)
  assert_resumes(engine, PROMPT[:45], 40)


@pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels")
@pytest.mark.parametrize(("backend", "moves"), [("cpu-portable", True), ("xla", False)])
def test_entries_move_to_another_machine_with_the_same_arithmetic(
  backend, moves, tmp_path, monkeypatch
):
  saver = fnx.Engine(tiny_weights(), prefix_budget=2**20, backend="cpu" if moves else backend)
  saver.prefixes.add(Prefix(np.int32([3, 1, 4]), "none", {"logits": np.zeros(3)}))
  saver.save_prefixes(tmp_path)
  monkeypatch.setattr("platform.machine", lambda: "another")
  monkeypatch.setattr("jax.__version__", "99")
  other = fnx.Engine(tiny_weights(), backend=backend)
  (entry,) = prefixes.read(tmp_path, other.weights, other._numerics())
  assert bool(entry.arrays) == moves


@pytest.mark.parametrize("changed", ["a weight", "the table", "the dtype"])
def test_a_cache_from_other_weights_is_refused(engine, changed, tmp_path):
  run(engine, PROMPT[:12], max_tokens=1)
  engine.save_prefixes(tmp_path)
  weights = tiny_weights()
  head = {"weight": weights.params["lm_head"]["weight"].at[3, 3].add(1e-3)}
  others = {
    "a weight": dataclasses.replace(weights, params={**weights.params, "lm_head": head}),
    "the table": dataclasses.replace(weights, table=Table(TINY, [[-weights.table.shards[0][0]]])),
    "the dtype": tiny_weights("bfloat16"),
  }
  with pytest.raises(fnx.FnxError, match="other weights"):
    fnx.Engine(others[changed], prefix_budget=2**20).load_prefixes(tmp_path)


@pytest.mark.parametrize("damage", ["a bit", "a page", "a cut", "a lost file"])
def test_damaged_states_are_rebuilt_from_their_tokens(damage, engine, tmp_path, caplog):
  def held():
    return {(len(x.tokens), name): x.arrays[name] for x in engine.prefixes for name in x.arrays}

  run(engine, PROMPT, max_tokens=1)
  engine.save_prefixes(tmp_path)
  expected = held()
  spoil(largest_data_file(tmp_path), damage)
  engine.prefixes.clear()
  engine.load_prefixes(tmp_path)
  assert "Rebuilding prefixes" in caplog.text
  assert held().keys() == expected.keys()
  for (length, name), array in held().items():
    if not name.endswith("pooled") and "head" not in name:  # these hold slots past the length
      assert_same_bits(array, expected[length, name], name)
  assert_resumes(engine, PROMPT[:45], 40)


@pytest.mark.parametrize("change", [{"tokens": [9]}, {"drafter": "mtq"}, {"tokens": "9"}])
def test_a_damaged_index_is_refused(change, engine, tmp_path):
  run(engine, PROMPT[:12], max_tokens=1)
  engine.save_prefixes(tmp_path)
  index = json.loads((tmp_path / "prefixes.json").read_text())
  index["entries"][0] |= change
  (tmp_path / "prefixes.json").write_text(json.dumps(index))
  with pytest.raises(fnx.FnxError, match=r"is damaged at entries\.0"):
    engine.load_prefixes(tmp_path)


def test_a_request_from_before_a_new_table_leaves_no_prefix(engine):
  ticket = engine.batch(1, chunk=16).submit(PROMPT, 3)
  engine.use_table(tiny_weights().table.with_options())
  ticket.result()
  assert not engine.prefixes
  engine.use_table(tiny_weights().table)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_stored_format_opens(version, tmp_path):
  weights = read(FIXTURES / ("transformers" if version < 3 else "transformers_images"))
  folder = FIXTURES / f"prefixes_v{version}"
  stored = json.loads((folder / "prefixes.json").read_text())
  (prefix,) = prefixes.read(folder, weights, lambda _: stored["entries"][0]["numerics"])
  pads = [210] * 12 * (version > 2)
  assert prefix.tokens.tolist() == [*pads, 3, 1, 4, 1, 5]
  assert prefix.drafter == stored["entries"][0]["drafter"]
  if version == 1:  # it has no digests, so its states are always rebuilt
    assert not prefix.arrays
  else:
    assert prefix.arrays["state-history"].tolist() == [[4, 1, 5]]
  if version > 2:
    assert_same_bits(prefix.images[0].image.pixels, noise(18, 24))
    assert prefix.arrays["state-shifts"].tolist() == [[[-8] * 3] * 3]

  later = shutil.copytree(folder, tmp_path / "later")
  (later / "prefixes.json").write_text(json.dumps({**stored, "version": 4}))
  with pytest.raises(fnx.FnxError, match="format version 4"):
    prefixes.read(later, weights, "xla")


RUNS = st.lists(
  st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 254, 256])), min_size=1, max_size=4
)


@given(st.lists(st.tuples(RUNS, st.sampled_from(["mtp", "lookup", "none"]), st.sampled_from("ab"))))
def test_the_cache_finds_what_a_search_of_all_its_entries_would(requests):
  cache = PrefixCache(6000, 2048)
  for runs, drafter, salt in requests:
    tokens = np.repeat(*zip(*runs, strict=True)).astype(np.int32)
    lengths = [
      len(each.tokens)
      for each in cache
      if each.salt == salt and drafter in (each.drafter, "none")
      if np.array_equal(each.tokens, tokens[: len(each.tokens)])
    ]
    found = cache.longest(tokens, drafter, salt)
    assert (found and len(found.tokens)) == max(lengths, default=None)
    cache.add(Prefix(tokens, drafter, {}, salt=salt))
    assert cache.nbytes == sum(each.nbytes for each in cache) <= 6000


def test_finding_and_saving_a_prefix_look_at_no_other_entry():
  cache = PrefixCache(2**30, 2048)
  for first in range(300):
    cache.add(Prefix(np.array([first, 1], np.int32), "mtp", {}))
  for entry in list(cache)[1:]:
    vars(entry).clear()  # so that any use of it raises
  assert cache.longest(np.array([0, 1, 2]), "mtp").tokens.tolist() == [0, 1]
  cache.add(Prefix(np.array([0, 1, 2], np.int32), "mtp", {}))
  assert len(cache) == 301
