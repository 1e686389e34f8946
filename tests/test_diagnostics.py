import dataclasses
import functools

import numpy as np
import pytest

import fnx
from fnx.cli import main
from fnx.diagnostics import compare_traces, read_trace, record_trace, write_trace
from fnx.model import commit
from fnx.reference import ReferenceDecoder
from fnx.speculative import STRATEGIES
from fnx.weights import random_weights, save
from tests.support import FIXTURES, TINY, some_tokens, tiny, tiny_weights

TOKENS = some_tokens(30)
LAYER = "model.language_model.layers."
EXPERTS, BLOCKS = LAYER + "1.mlp.gate.experts", LAYER + "1.self_attn.indexer.blocks"


@functools.cache
def recorded():
  return record_trace(fnx.Engine(tiny_weights()), TOKENS, chunk=7)


def copy():
  return {name: array.copy() for name, array in recorded().items()}


def test_a_trace_holds_what_the_reference_computes_under_the_checkpoints_names():
  trace, reference = recorded(), ReferenceDecoder(TINY, tiny_weights().tensors())
  for t in range(29):
    np.testing.assert_allclose(trace["lm_head"][t], reference.step(TOKENS[t]), atol=1e-4)
    np.testing.assert_allclose(trace[LAYER + "0"][t], reference.streams[0].ravel(), atol=1e-4)
    _, own = reference.draft_step(reference.streams[-1], TOKENS[t + 1])
    np.testing.assert_allclose(trace["mtp.layers.0"][t], own.ravel(), atol=1e-4)
  modules = {
    name.removesuffix(".weight")
    for name in tiny_weights().tensors()
    if name.endswith("proj.weight")
  }
  assert modules <= trace.keys()
  assert trace[BLOCKS][[2, 3, 7]].tolist() == [[-1, -1], [0, -1], [0, 1]]
  assert set(trace[BLOCKS][29]) == set(
    np.argsort(-trace[BLOCKS[:-6] + "scores"][29], stable=True)[:2]
  )
  assert set(trace[EXPERTS][9]) == set(np.argsort(-trace[LAYER + "1.mlp.gate"][9])[:2])
  assert trace[LAYER + "0.ple.ple_embedding.row_ids"].shape == (30, TINY.ngram_heads)
  assert compare_traces(trace, trace, tolerance=0).ignored == []


def test_a_wrong_tap_is_found_at_its_module_and_at_the_first_position_that_it_touches():
  weights = tiny_weights()
  params = {**weights.params, "layers_0": {**weights.params["layers_0"]}}
  ple = params["layers_0"]["ple"]
  params["layers_0"]["ple"] = {
    **ple,
    "conv1d": {"weight": ple["conv1d"]["weight"].at[..., 0].set(0)},
  }
  faulty = record_trace(fnx.Engine(dataclasses.replace(weights, params=params)), TOKENS)
  first = compare_traces(recorded(), faulty, tolerance=0).first
  assert (first.name, first.position, first.near_tie) == (LAYER + "0.ple.conv1d", 9, False)


def tied(choices, scores, gap):
  """Two traces that chose otherwise at position 20, where the scores are `gap` apart."""
  a, b = copy(), copy()
  stronger, weaker = a[choices][20]
  other = next(i for i in range(5) if i not in (stronger, weaker))
  for trace in (a, b):
    trace[scores][20, :5] = 0
    trace[scores][20, [stronger, weaker, other]] = 1, 0.5, 0.5 - gap
  b[choices][20, 1] = other
  return a, b


@pytest.mark.parametrize(
  ("choices", "scores"), [(EXPERTS, EXPERTS[:-8]), (BLOCKS, BLOCKS[:-6] + "scores")]
)
@pytest.mark.parametrize(("gap", "near_tie"), [(1e-6, True), (0.1, False)])
def test_a_near_tie_is_told_from_a_fault(choices, scores, gap, near_tie):
  a, b = tied(choices, scores, gap)
  b["lm_head"][20:] += 0.05 * np.roll(b["lm_head"][20:], 1, axis=1)
  first = compare_traces(a, b).first
  assert (first.name, first.position, first.near_tie) == (choices, 20, near_tie)
  first = compare_traces(a, {"tokens": TOKENS, "lm_head": b["lm_head"]}).first
  assert (first.name, first.position, first.near_tie) == ("lm_head", 20, near_tie)


@pytest.mark.parametrize(
  "garble",
  [lambda x: x * np.nan, lambda x: x * np.inf, np.zeros_like, np.fliplr, lambda x: 3 * x],
  ids=["NaN", "infinite", "zeros", "shuffled", "tripled"],
)
@pytest.mark.parametrize("start", [20, 25])
def test_a_near_tie_does_not_excuse_garbage(garble, start):
  a, b = tied(EXPERTS, EXPERTS[:-8], 1e-6)
  b["lm_head"][20] += 0.05 * b["lm_head"][20, ::-1]
  b["lm_head"][start:] = garble(b["lm_head"][start:])
  for theirs in (b, {"tokens": TOKENS, "lm_head": b["lm_head"]}):
    first = compare_traces(a, theirs, tolerance=1e-2).first
    assert (first.name, first.position, first.near_tie) == ("lm_head", start, False)


@pytest.mark.parametrize(
  ("dtype", "tolerance"),
  [("float64", 0), ("float16", 1e-3), ("bfloat16", 1e-2), ("float8_e4m3fn", 0.1)],
)
def test_a_trace_may_have_any_float_dtype(dtype, tolerance, tmp_path):
  logits = recorded()["lm_head"].astype(dtype)
  logits[17, 3] = 40
  write_trace(tmp_path / "b", {"tokens": TOKENS, "lm_head": logits})
  theirs = read_trace(tmp_path / "b")
  assert theirs["lm_head"].dtype == dtype
  assert compare_traces(recorded(), theirs, tolerance=tolerance).first.position == 17


def test_another_engine_may_write_fewer_names_other_axes_and_unsorted_choices():
  trace = recorded()
  theirs = {"tokens": TOKENS[None], EXPERTS: trace[EXPERTS][:, ::-1], "mine": np.ones(3)}
  theirs[LAYER + "1"] = trace[LAYER + "1"].reshape(1, 30, 3, -1).astype(np.float64)
  assert compare_traces(trace, theirs).first is None
  theirs[LAYER + "1"][0, 4, 0, 0] = np.nan
  assert compare_traces(trace, theirs).first.position == 4


@pytest.mark.parametrize(
  ("theirs", "cause"),
  [
    ({"tokens": TOKENS[::-1]}, "different tokens"),
    ({"tokens": TOKENS[:0], "lm_head": np.ones((0, 67))}, "no tokens"),
    ({"tokens": TOKENS, "lm_head": np.ones((0, 67))}, "lm_head has shape"),
    ({"tokens": TOKENS}, "share no activation"),
    ({"tokens": TOKENS, "lm_head": np.ones((30, 5))}, "lm_head has shape"),
  ],
)
def test_traces_that_cannot_be_compared_are_refused(theirs, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    compare_traces(recorded(), theirs)


def test_diff_names_the_place_and_plots(tmp_path, capsys):
  faulty = copy()
  faulty[LAYER + "0.ple.ple_embedding.row_ids"][11, 2] += 1
  write_trace(tmp_path / "a", recorded())
  write_trace(tmp_path / "b", faulty)
  main(["diff", f"{tmp_path}/a", f"{tmp_path}/a"])
  assert "agree" in capsys.readouterr().out
  with pytest.raises(SystemExit, match="3"):
    main(["diff", f"{tmp_path}/a", f"{tmp_path}/b", f"--plot={tmp_path}/error.png"])
  assert f"position 11, in {LAYER}0.ple.ple_embedding.row_ids: head 2" in capsys.readouterr().out
  assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")


def test_the_first_trace_format_still_opens():
  trace, expected = (
    read_trace(FIXTURES / "trace_v1.safetensors"),
    np.load(FIXTURES / "transformers/expected.npz"),
  )
  theirs = {"tokens": expected["tokens"][:4], "lm_head": expected["logits"][:4]}
  assert compare_traces(trace, theirs).first is None
  assert compare_traces(trace, trace).ignored == []


def test_check_passes_the_contract_and_fails_a_rollback_that_forgets(tmp_path, monkeypatch, capsys):
  def forgets_the_history(verified, kept):
    state = commit(verified.before, verified.trail, kept)
    return state.replace(history=verified.before.history)

  config = tiny(layer_types=("linear_attention",), mtp_num_hidden_layers=0)
  save(random_weights(config, dtype="float32"), tmp_path)
  monkeypatch.setitem(STRATEGIES, "replay", forgets_the_history)
  with pytest.raises(SystemExit):
    main(["check", f"--model={tmp_path}"])
  printed = capsys.readouterr()
  (failed,) = [line for line in printed.out.splitlines() if line.startswith("FAIL")]
  assert "replay rollback" in failed
  assert "1 of 11 checks failed" in printed.err and "pass  rule 4  ops" in printed.out
