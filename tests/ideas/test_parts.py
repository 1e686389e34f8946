import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import fnx
from fnx import ops
from fnx.cli import ideas, main
from fnx.diagnostics import bits, check_contract, compare, record_trace
from fnx.model import (
  STOCK,
  DeltaRule,
  Read,
  Unencoded,
  indexer_selector,
  initial_state,
  top_k_router,
)
from fnx.speculative import RejectionSampling, Verification
from fnx.weights import Checkpoint, convert, random_weights, save
from tests.support import (
  CPU_KERNELS_HERE,
  TINY,
  assert_same_bits,
  some_tokens,
  tiny,
  tiny_engine,
  tiny_weights,
)
from tests.test_gradients import by_name, summed_gradients

IDEAS = Path(__file__).parents[2] / "examples/ideas"
LAYER = "model.language_model.layers."
TOKENS = some_tokens(30)


@functools.cache
def example(name):
  return ideas.parts(str(IDEAS / f"{name}.py"))


def engine_with(parts):
  return fnx.Engine(tiny_weights(), parts=parts)


def largest_change(parts):
  return np.abs(engine_with(parts).score(TOKENS) - tiny_engine().score(TOKENS)).max(1)


def state_bytes(engine):
  shapes = jax.eval_shape(lambda: initial_state(engine.model, 1, 256))
  return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  root = tmp_path_factory.mktemp("parts")
  save(random_weights(tiny(layer_types=("linear_attention",), ple_embed_dim=48)), root / "model")
  np.save(root / "tokens.npy", TOKENS)
  return root


@functools.cache
def examples_together():
  return fnx.Parts(
    router=example("fewer_experts").router,
    selector=example("sink_and_recent").selector,
    cache_codec=example("int8_kv_cache").cache_codec,
    state_codec=example("int8_recurrent_state").state_codec,
    taps=example("steering_vector").taps,
  )


def test_the_contract_holds_with_the_examples():
  assert not [x for x in check_contract(tiny_weights(), parts=examples_together()) if not x.passed]


@pytest.mark.optimised
def test_on_xla_too_they_give_a_token_the_same_bits_alone_and_among_many():
  engine = fnx.Engine(tiny_weights(), backend="xla", parts=examples_together())
  assert_same_bits(engine.score(TOKENS, chunk=1), engine.score(TOKENS, chunk=16))


def test_the_contract_holds_with_a_mixer_and_another_acceptance_rule():
  parts = fnx.Parts(mixers={1: example("sliding_window").mixers[3]}, acceptance=RejectionSampling())
  assert [x for x in check_contract(tiny_weights(), parts=parts) if not x.passed] == []


def test_gradients_pass_through_parts_and_keep_their_bits():
  parts = fnx.Parts(
    router=lambda logits, _: (jax.nn.sigmoid(logits[:2]), jnp.arange(2)),
    cache_codec=example("int8_kv_cache").cache_codec,
    mixers={0: Recurrence()},
    taps=example("steering_vector").taps,
  )
  engine = engine_with(parts)
  found, logprobs = summed_gradients(engine, engine.weights.params, TOKENS)
  assert_same_bits(logprobs, np.float32(engine.logprobs([TOKENS])[0].logprobs))
  assert all(x.any() == ("indexer" not in name) for name, x in by_name(found).items())
  assert all(np.isfinite(x).all() for x in by_name(found).values())


class Negated:
  encode = decode = staticmethod(jnp.negative)


class Recurrence(DeltaRule):
  pass


# fnx cannot tell that any of these is the stock piece, so they run as a user's would.
UNCHANGING = {
  "router": lambda logits, site: top_k_router(logits, site),
  "selector": lambda scores, *_: 2 * scores,
  "cache_codec": Negated(),
  "taps": {"layers.*": lambda x: x, "layers.*.mlp.gate.experts": lambda ids: ids + 0},
}


@pytest.mark.parametrize(
  ("dtype", "backend", "mixing"),
  [
    ("bfloat16", "auto", {"state_codec": Negated()}),
    ("float32", "auto", {"mixers": {0: Recurrence()}}),
    pytest.param("bfloat16", "xla", {"state_codec": Negated()}, marks=pytest.mark.optimised),
  ],
)
def test_parts_that_change_nothing_change_no_bit(dtype, backend, mixing):
  weights = random_weights(tiny(linear_key_head_dim=40, indexer_budget=72), dtype=dtype)
  stock = fnx.Engine(weights, backend=backend)
  changed = fnx.Engine(weights, backend=backend, parts=fnx.Parts(**UNCHANGING, **mixing))
  assert_same_bits(changed.score(some_tokens(100)), stock.score(some_tokens(100)))


def test_the_stock_pieces_are_the_default_parts():
  given = fnx.Parts(
    router=top_k_router,
    selector=indexer_selector,
    mixers={0: DeltaRule()},
    cache_codec=Unencoded(),
    state_codec=None,
  )
  assert jax.tree.structure(dataclasses.replace(given, mixers={})) == jax.tree.structure(STOCK)
  assert not given.changes_logits
  assert_same_bits(engine_with(given).score(TOKENS), tiny_engine().score(TOKENS))


@pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels")
@pytest.mark.parametrize("backend", ["cpu", "cpu-portable"])
def test_the_examples_run_in_the_kernels_with_the_same_bits_everywhere(backend):
  window = fnx.Parts(mixers={1: example("sliding_window").mixers[3]}, taps=example("no_table").taps)
  for parts, expected in ((examples_together(), "80d687c0b7e8a446"), (window, "3f54ec52820efcbd")):
    engine = fnx.Engine(tiny_weights(), backend=backend, parts=parts)
    assert fnx.ops.arithmetic.digest(engine.score(TOKENS)) == expected
    assert bits.in_xla(engine) == []


@pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels")
def test_compare_and_check_name_a_part_that_runs_in_xla(folder, capsys):
  idea = "import jax.numpy as jnp, fnx\nparts = fnx.Parts(taps={'layers.0': jnp.arctan})"
  (folder / "angles.py").write_text(idea)
  flags = f"--model={folder}/model", f"--idea={folder}/angles.py"
  main(["compare", *flags, f"--tokens={folder}/tokens.npy", "--repeats=0"])
  main(["check", *flags])
  said = "the tap on layers.0 runs in XLA, because of atan"
  printed = capsys.readouterr().out
  assert f"In B, {said}.\n" in printed and f"skip  rule 4  {said}\n" in printed


def test_traces_show_the_experts_and_blocks_that_parts_chose():
  chosen = fnx.Parts(
    router=example("fewer_experts").router, selector=example("sink_and_recent").selector
  )
  trace = record_trace(engine_with(chosen), TOKENS)
  best = trace[LAYER + "0.mlp.gate"].argmax(1)
  assert trace[LAYER + "0.mlp.gate.experts"].tolist() == best[:, None].tolist()
  assert sorted(trace[LAYER + "1.self_attn.indexer.blocks"][29]) == [0, 6]


@pytest.mark.parametrize("name", ["int8_kv_cache", "int8_recurrent_state"])
def test_a_codec_saves_memory_at_a_small_error(name):
  assert state_bytes(engine_with(example(name))) < state_bytes(tiny_engine())
  assert 1e-5 < np.median(largest_change(example(name))) < 0.1


def test_a_window_is_full_attention_until_selection_starts():
  change = largest_change(fnx.Parts(mixers={1: example("sliding_window").mixers[3]}))
  assert change[:11].max() < 1e-4 < change[16:].min()


def test_without_the_table_its_rows_do_not_matter():
  engine = engine_with(example("no_table"))
  before = engine.score(TOKENS)
  engine.use_table(random_weights(TINY, seed=1).table)
  assert_same_bits(engine.score(TOKENS), before)
  assert not np.array_equal(before, tiny_engine().score(TOKENS))


def test_a_tap_that_reads_gets_what_a_trace_has_and_changes_no_bit():
  seen = {}

  def note(name, positions, values):
    seen.update(zip(positions.tolist(), values, strict=True))

  engine = engine_with(fnx.Parts(taps={"layers.1": Read(note)}))
  assert_same_bits(engine.score(TOKENS), tiny_engine().score(TOKENS))
  jax.effects_barrier()
  expected = record_trace(tiny_engine(), TOKENS)[LAYER + "1"]
  assert_same_bits(np.array([seen[i] for i in range(len(seen))]).reshape(expected.shape), expected)


@pytest.mark.parametrize(
  ("given", "cause"),
  [
    ({"taps": {"layers.7": jnp.negative}}, "no activation is named layers.7"),
    ({"taps": {"layers.0": 3}}, "layers.0|taps"),
    ({"taps": {"layers.0": jnp.sum}}, "shape"),
    ({"mixers": {2: DeltaRule()}}, "the layer of a mixer"),
    ({"mixers": {1: DeltaRule()}, "selector": max}, "no layer of this model would use"),
    ({"router": 3}, "router"),
  ],
)
def test_a_part_that_cannot_apply_is_refused(given, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    engine_with(fnx.Parts(**given)).score(TOKENS)


def test_a_warm_engine_follows_a_new_config_and_a_new_model():
  engine = fnx.Engine(tiny_weights(), prefix_budget=2**20)
  stock = engine.score(TOKENS)
  engine.generate(TOKENS, 1, 0)
  engine.config = tiny(num_experts_per_tok=1)
  assert not list(engine.prefixes)
  fewer = engine.score(TOKENS)
  assert not np.array_equal(fewer, stock)
  engine.model = engine.model.clone(config=TINY, parts=example("fewer_experts"))
  np.testing.assert_allclose(engine.score(TOKENS), fewer, atol=1e-4)
  with pytest.raises(fnx.FnxError, match="shapes that the new config implies"):
    engine.config = tiny(num_experts=6)
  assert engine.config == TINY


def test_states_that_an_idea_saved_are_not_the_stock_models(tmp_path):
  changed = fnx.Engine(tiny_weights(), prefix_budget=2**20, parts=example("steering_vector"))
  changed.generate(TOKENS, 1, 0)
  changed.save_prefixes(tmp_path / "prefixes")
  stock = fnx.Engine(tiny_weights(), prefix_budget=2**20)
  stock.load_prefixes(tmp_path / "prefixes")
  (ours,), (theirs,) = stock.prefixes, changed.prefixes
  assert not np.array_equal(ours.arrays["logits"], theirs.arrays["logits"])


def test_rejection_sampling_keeps_the_targets_distribution():
  count = 20_000
  p, q = np.float32([[0.5, 0.3, 0.15, 0.05, 0], [0.1, 0.2, 0.3, 0.2, 0.2]])
  drafts = np.random.default_rng(0).choice(5, (count, 1), p=q / q.sum()).astype(np.int32)
  verification = Verification(
    drafts=jnp.asarray(drafts),
    draws=jnp.zeros_like(drafts),
    proposed=jnp.tile(q, (count, 1, 1)),
    target=lambda: jnp.tile(p, (count, 1, 1)),
    positions=jnp.arange(count)[:, None],
    seeds=jnp.zeros((count, 2), jnp.uint32),
  )
  tokens = np.asarray(RejectionSampling()(verification))
  found = np.bincount(tokens.ravel(), minlength=5)
  assert found[4] == 0
  assert scipy.stats.chisquare(found[:4], np.array([10, 6, 3, 1]) * count / 20).pvalue > 1e-3
  assert (tokens == drafts).mean() == pytest.approx(np.minimum(p, q).sum(), abs=0.015)


def test_an_engine_that_rejects_samples_draws_as_serial_decoding_does():
  def second_tokens(engine, depth, seeds):
    batch = engine.batch(1)
    settings = {"temperature": 1.0, "top_k": 3, "stop_tokens": [], "depth": depth}
    tickets = [batch.submit(TOKENS[:4], max_tokens=3, seed=seed, **settings) for seed in seeds]
    results = [ticket.result() for ticket in tickets]
    assert all(bool(result.drafted) == bool(depth) for result in results)
    return np.bincount([result.tokens[1] for result in results], minlength=TINY.vocab_size)

  engine = engine_with(fnx.Parts(acceptance=RejectionSampling()))
  counts = np.array(
    [second_tokens(engine, 1, range(400)), second_tokens(tiny_engine(), 0, range(400, 800))]
  )
  assert scipy.stats.chi2_contingency(counts[:, counts.any(0)]).pvalue > 1e-3


def scored(folder, *more):
  paths = [f"--model={folder}/model", f"--tokens={folder}/tokens.npy", f"--out={folder}/out.npy"]
  main(["score", *paths, *more])
  return np.load(folder / "out.npy")


def test_the_command_line_applies_settings_and_ideas(folder):
  by_setting = scored(folder, "--set=num_experts_per_tok=1")
  by_idea = scored(folder, f"--idea={IDEAS}/fewer_experts.py")
  np.testing.assert_allclose(by_idea, by_setting, atol=1e-4)
  assert np.abs(scored(folder) - by_setting).max() > 1e-2


@pytest.mark.parametrize(
  ("flag", "cause"),
  [
    ("--set=num_experts_per_token=1", "did you mean num_experts_per_tok"),
    ("--set=num_experts_per_tok", "KEY=VALUE"),
    ("--set=num_experts_per_tok=two", "num_experts_per_tok"),
    ("--set=num_experts=7", "has shape [5, 26, 13]"),
    ("--set=rope_parameters.factor=2", "only under YaRN"),
    ("--idea={}/empty.py", "must set parts"),
    ("--idea={}/broken.py", "line 2: ZeroDivisionError"),
    ("--idea={}/absent.py", "absent.py"),
  ],
)
def test_a_change_that_cannot_be_made_is_named(folder, flag, cause, capsys):
  (folder / "empty.py").write_text("")
  (folder / "broken.py").write_text("import fnx\n1 / 0\n")
  with pytest.raises(SystemExit):
    scored(folder, flag.format(folder))
  assert cause in capsys.readouterr().err


def test_a_patch_to_the_code_takes_effect_on_a_warm_engine_or_is_refused(folder, monkeypatch):
  engine = fnx.load(folder / "model")
  before = engine.score(TOKENS)
  with monkeypatch.context() as patch:
    patch.setattr(ops, "matmul", lambda *a, real=ops.matmul, **k: 2 * real(*a, **k))
    assert not np.array_equal(engine.score(TOKENS), before)
    with pytest.raises(fnx.FnxError, match="patched for A as well as B"):
      compare(engine, engine, [TOKENS], repeats=0)
  assert_same_bits(engine.score(TOKENS), before)
  monkeypatch.setattr(ops, "block_scores", max)
  with pytest.raises(fnx.FnxError, match="a selector instead"):
    engine.score(TOKENS)


@pytest.mark.parametrize(("bits", "table_bits"), [(None, 4), (4, 8), (8, 16)])
def test_the_table_may_have_its_own_bits(folder, tmp_path, bits, table_bits):
  convert(Checkpoint(folder / "model"), tmp_path / "out", bits=bits, table_bits=table_bits)
  table = Checkpoint(tmp_path / "out").load().table
  assert getattr(table.stored[0].codec, "bits", 16) == table_bits
