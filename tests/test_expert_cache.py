"""Experts on the host and a cache of them on the card, which is the emulator here."""

import gc
import json

import jax
import numpy as np
import pytest

import fnx
from experiments.support.cache_policies import least_recently_used
from fnx import ops
from fnx.cli import main
from fnx.engine import plan
from fnx.engine.expert_meter import ExpertMeter
from fnx.engine.programs import Programs
from fnx.ops.cuda import expert_cache, host_products, launches
from fnx.ops.mapped import ExpertFiles, Mapped, Reads, StoredStack, files_of
from fnx.storage.quantised import Quantised
from fnx.weights import PRESETS, Checkpoint, save
from fnx.weights.tree import nbytes
from tests import gguf_packs
from tests.support import BACKENDS_HERE, assert_same_bits, some_tokens, tiny_weights

CARD = next((name for name in BACKENDS_HERE if name.startswith("cuda")), None)
needs_a_card = pytest.mark.skipif(not CARD, reason="needs a card or the emulator")
EXPERTS, OUTPUTS, INPUTS = 9, 3, 64
VALUES = np.random.default_rng(0).standard_normal((EXPERTS * OUTPUTS, INPUTS), np.float32)
ROWS = Quantised.of(VALUES, 4, 32).astype("bfloat16")
RESIDENT = ROWS.map(lambda leaf: leaf.reshape(EXPERTS, OUTPUTS, -1))
EXPERT_BYTES = nbytes(RESIDENT) // EXPERTS


def mapped(slots):
  stored = StoredStack(RESIDENT.shape, lambda start, stop: ROWS[start:stop], ())
  return Mapped(ExpertFiles([stored], slots * EXPERT_BYTES), 0, RESIDENT.dtype)


def product(stack, ids):
  return ops.expert_matmul(VALUES[np.arange(len(ids)) % len(VALUES)], ids, stack, backend=CARD)


@needs_a_card
@pytest.mark.parametrize("slots", [0, 2, 5, EXPERTS])
def test_cuda_evicts_the_least_recently_used_and_changes_no_bit(slots):
  stack, generator = mapped(slots), np.random.default_rng(slots)
  sizes = [3] * 8 + [330] + [3] * 8  # that many take the wide kernel
  steps = [generator.integers(EXPERTS, size=rows, dtype=np.int32) for rows in sizes]
  for ids, misses in zip(
    steps, least_recently_used([x.tolist() for x in steps], slots), strict=True
  ):
    before = stack.files.reads
    assert_same_bits(product(stack, ids), product(RESIDENT, ids))
    hits = len(set(ids)) - misses
    assert stack.files.reads - before == Reads(misses * EXPERT_BYTES, 0, hits, misses)


@needs_a_card
def test_a_product_that_overtakes_another_evicts_nothing_that_the_other_has_found(monkeypatch):
  stack, ids = mapped(2), np.array([0, 1], np.int32)

  def launch(library, kernel, *grid, **fields):
    results = jax.block_until_ready(launches.launch(library, kernel, *grid, **fields))
    if kernel == "Fetch":
      monkeypatch.undo()
      assert_same_bits(product(stack, ids + 2), product(RESIDENT, ids + 2))
    return results

  monkeypatch.setattr(host_products, "launch", launch)
  for _ in range(2):
    assert_same_bits(product(stack, ids), product(RESIDENT, ids))
  assert (stack.files.reads.expert_hits, stack.files.reads.expert_misses) == (2, 4)


@needs_a_card
def test_the_cache_closes_with_its_weights_and_then_gives_nan():
  stack, ids = mapped(2), np.array([0, 1], np.int32)
  compiled = jax.jit(product).lower(stack, ids).compile()
  (cache,) = stack.files.caches.values()
  assert np.isfinite(compiled(stack, ids)).all()
  expert_cache._keeper.submit(cache.close).result()
  assert np.isnan(compiled(stack, ids)).all()

  other = mapped(2)
  product(other, ids).block_until_ready()
  (cache,) = other.files.caches.values()
  del other
  gc.collect()
  assert not expert_cache._keeper.submit(lambda: cache in expert_cache._open).result()


@needs_a_card
@pytest.mark.slow
def test_a_model_in_low_bits_gives_the_cpus_logits_and_tokens_wherever_its_experts_lie(tmp_path):
  gguf_packs.write(tmp_path / "m.gguf", gguf_packs.LOW_BIT_TYPES)
  checkpoint, prompt = Checkpoint(tmp_path / "m.gguf"), some_tokens(5)

  def run(**options):
    result = fnx.load(checkpoint, **options).generate(prompt, 3, 0, 2.0, logprobs=4, stop_tokens=[])
    return result, (result.tokens, result.logprobs, result.top_logprobs)

  _, expected = run()
  whole = checkpoint.sizes("mapped")[1]
  runs = [run(backend=CARD, weights="mapped", expert_cache_bytes=x) for x in (0, whole // 2, whole)]
  assert [found for _, found in runs] == [expected] * 3 == [run(backend=CARD)[1]] * 3
  none, half, every = (result for result, _ in runs)
  assert 0 == none.expert_hits < half.expert_hits <= every.expert_hits
  assert len({x.expert_hits + x.expert_misses for x in (none, half, every)}) == 1
  assert every.expert_bytes <= whole < none.expert_bytes


@needs_a_card
@pytest.mark.slow
def test_a_prompt_streams_the_experts_once_and_drafts_are_counted_once(tmp_path, monkeypatch):
  save(tiny_weights(), tmp_path)
  expected = fnx.load(tmp_path).generate(some_tokens(20), 9, 0, 2.0, stop_tokens=[])
  engine = fnx.load(tmp_path, backend=CARD, weights="mapped", expert_cache_bytes=0)
  widths, prefill = [], Programs.prefill
  monkeypatch.setattr(
    Programs, "prefill", lambda *x: widths.append(x[3].tokens.shape[1]) or prefill(*x)
  )
  result = engine.generate(some_tokens(20), 9, 2, 2.0, stop_tokens=[])
  assert result.tokens == expected.tokens
  assert widths == [64] and engine.batch()._resumer.chunk == 2048
  (files,) = files_of(engine.weights.params)
  assert Reads(result.expert_bytes, 0, result.expert_hits, result.expert_misses) == files.reads


def test_a_full_card_names_the_cache():
  files = ExpertFiles([], 2 * 10**9)
  files.caches["library"] = None
  full = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
  with (
    pytest.raises(fnx.FnxError, match=r"holds 2\.0 GB"),
    ExpertMeter([files]).explaining_a_full_card(),
  ):
    raise full


def test_a_plan_for_a_card_gives_the_cache_what_is_spare_and_the_host_the_rest(capsys):
  config, size = PRESETS["slice"], 2**40

  def on_a_card(**sizes):
    return plan(config, 4096, backend="cuda", **{"device_bytes": size, "host_bytes": size} | sizes)

  resident = on_a_card()
  assert resident.fits and not resident.mapped and not resident.expert_cache
  assert resident.total + resident.host_total == plan(config, 4096, weights="resident").total
  small = on_a_card(device_bytes=resident.total - 1)
  assert small.weights + small.mapped == resident.weights
  assert small.host_total == resident.host_total + small.mapped

  uncached = on_a_card(weights="mapped", expert_cache_bytes=0).total
  assert on_a_card(weights="mapped", device_bytes=uncached + 999).expert_cache == 999
  with pytest.raises(fnx.FnxError, match="but the device has"):
    on_a_card(weights="mapped", device_bytes=uncached - 1).check()
  with pytest.raises(fnx.FnxError, match=r"\(mapped .*\) of the host's memory"):
    on_a_card(weights="mapped", host_bytes=small.host_total - 1).check()

  command = ["plan", "--preset=slice", "--backend=cuda", "--weights=mapped", "--device_gib=80"]
  main([*command, "--host_gib=80", "--json"])
  printed = json.loads(capsys.readouterr().out)
  assert printed["expert_cache"] == printed["mapped"] == small.mapped
  with pytest.raises(SystemExit, match="2"):
    main([*command, "--host_gib=1"])
  assert "the card caches 100%" in capsys.readouterr().out
