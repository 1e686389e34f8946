import dataclasses
import functools
import json
import shutil
import tracemalloc

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import fnx
from fnx.cli import main
from fnx.diagnostics import compare, record_trace, save_baseline
from fnx.weights import random_weights, save
from tests.chats import chat_files
from tests.support import (
  CPU_KERNELS_HERE,
  FIXTURES,
  some_tokens,
  spoil,
  tiny,
  tiny_engine,
  tiny_weights,
)

DOCUMENTS = [some_tokens(150), some_tokens(1, seed=1), some_tokens(70, seed=2)]
UNTIMED = {"context": 100, "repeats": 0}
SERIAL = {"depth": 0, "max_tokens": 4}


@functools.cache
def changed():
  """Only the experts of the last layer differ."""
  weights = tiny_weights()
  layer = weights.params["layers_1"]
  experts = layer["mlp"]["experts"]
  mlp = layer["mlp"] | {"experts": experts | {"down_proj": 3 * experts["down_proj"]}}
  params = weights.params | {"layers_1": layer | {"mlp": mlp}}
  return fnx.Engine(dataclasses.replace(weights, params=params))


@functools.cache
def report():
  return compare(tiny_engine(), changed(), DOCUMENTS, **UNTIMED)


def logprobs_and_losses(engine):
  logprobs = []
  losses = []
  for document in DOCUMENTS:
    windows = [engine.score(document[at : at + 100]) for at in range(0, len(document), 100)]
    logprobs.append(log_softmax(np.concatenate(windows).astype(np.float64), axis=1))
    losses += list(-logprobs[-1][np.arange(len(document) - 1), document[1:]])
  return np.concatenate(logprobs), losses


def test_the_figures_are_those_of_the_two_engines_logits():
  (a, loss_a), (b, loss_b) = map(logprobs_and_losses, (tiny_engine(), changed()))
  kl = (np.exp(a) * (a - b)).sum(1)
  expected = {
    "perplexity_a": np.exp(np.mean(loss_a)),
    "perplexity_b": np.exp(np.mean(loss_b)),
    "kl_mean": kl.mean(),
    "kl_max": kl.max(),
    "top1_agreement": (a.argmax(1) == b.argmax(1)).mean(),
    "expert_agreement": 1,
    "positions": 221,
  }
  found = report().as_json()
  assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)
  quantiles = np.quantile(kl, [0.5, 0.99], method="inverted_cdf")
  assert [found["kl_median"], found["kl_p99"]] == pytest.approx(quantiles, rel=0.006)
  assert found["first_difference"] == {"document": 0, "position": 0, "block": "layers.1.mlp"}
  assert all(low <= found[name] <= high for name, (low, high) in found["intervals"].items())
  assert found["intervals"]["kl_mean"][0] < found["intervals"]["kl_mean"][1]


def test_a_model_has_its_own_bits_and_the_same_reply_with_drafts():
  same = compare(
    tiny_engine(),
    tiny_engine(),
    DOCUMENTS,
    context=100,
    limit=160,
    repeats=1,
    settings_a=SERIAL,
    settings_b=SERIAL | {"depth": 1},
  )
  assert (same.same_bits, same.kl_max, same.positions) == (True, 0, 160)
  assert same.speed.same_tokens and same.speed.tokens_per_round[0] == 1
  assert same.speed.decode_verdict in ("faster", "slower", "same")
  assert "the same at all 160 positions" in str(same)


def test_a_selector_first_shows_where_selection_starts_and_moves_experts():
  other = fnx.Engine(tiny_weights(), parts=fnx.Parts(selector=lambda scores, *_: -scores))
  tokens = DOCUMENTS[0][:60]
  found = compare(tiny_engine(), other, tokens, **UNTIMED)
  assert (found.first_difference.position, found.first_difference.block) == (
    11,
    "layers.1.self_attn",
  )
  name = "model.language_model.layers.1.mlp.gate.experts"
  a, b = (record_trace(engine, tokens)[name] for engine in (tiny_engine(), other))
  last_layer = np.mean([len({*x} & {*y}) / 2 for x, y in zip(a, b, strict=True)])
  assert last_layer < 1 and found.expert_agreement == pytest.approx((1 + last_layer) / 2)


def test_a_saved_baseline_gives_the_live_report(tmp_path):
  save_baseline(tmp_path, tiny_engine(), iter(DOCUMENTS), **UNTIMED)
  assert compare(tmp_path, changed()) == report()
  with pytest.raises(fnx.FnxError, match="limit was fixed"):
    compare(tmp_path, changed(), limit=3)
  spoil(tmp_path / "positions.bin", "a bit")
  with pytest.raises(fnx.FnxError, match=r"positions\.bin"):
    compare(tmp_path, changed())


def test_the_first_baseline_format_still_opens(tmp_path):
  shutil.copytree(FIXTURES / "baseline_v1", tmp_path / "saved")
  engine = fnx.load(FIXTURES / "transformers")
  found = compare(tmp_path / "saved", engine, settings_b=SERIAL)
  assert (found.positions, found.top1_agreement, found.expert_agreement) == (20, 1, 1)
  assert found.kl_max < 1e-9
  assert found.speed.same_tokens and found.speed.decode_verdict is None
  assert found.arithmetic_changed and found.as_json()["arithmetic_a"] is None
  assert "earlier release" in str(found) and "The arithmetic changed" in str(found)


@pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels")
def test_a_baseline_of_the_second_format_has_the_same_bits_on_any_machine():
  engine = fnx.load(FIXTURES / "transformers", backend="cpu")
  found = compare(FIXTURES / "baseline_v2", engine, repeats=0)
  assert (found.backend_a, found.arithmetic_a, found.positions) == ("cpu-portable", 1, 20)
  assert found.same_bits != found.arithmetic_changed


def test_memory_does_not_grow_with_the_corpus():
  def peak(documents):
    tracemalloc.start()
    corpus = (some_tokens(100, seed) for seed in range(documents))
    compare(tiny_engine(), changed(), corpus, **UNTIMED)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most

  report()
  logits_of_the_added = 100 * 100 * 67 * 4
  assert peak(130) < peak(30) + logits_of_the_added / 4


@pytest.mark.parametrize(
  ("arguments", "cause"),
  [
    ({"data": None}, "give the data"),
    ({"data": []}, "no tokens"),
    ({"data": "text"}, "no tokenizer"),
    ({"data": [[1], [2, 67]]}, "in document 1"),
    ({"context": 301}, "context"),
    ({"settings_b": {"seed": 1}}, "set seed themselves"),
  ],
)
def test_bad_arguments_are_named(arguments, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    compare(tiny_engine(), changed(), **{"data": DOCUMENTS} | UNTIMED | arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  root = tmp_path_factory.mktemp("compare")
  config = tiny(vocab_size=263, layer_types=("linear_attention",), mtp_num_hidden_layers=0)
  save(dataclasses.replace(random_weights(config), files=chat_files()), root / "a")
  save(tiny_weights(), root / "other_ids")
  (root / "text.txt").write_bytes("\ufeffgröße <|im_end|>\r\n".encode() + b"x" * 45)
  return root


def run(folder, *flags):
  main(["compare", f"--model={folder}/a", *(flag.format(folder) for flag in flags)])


def test_the_command_applies_a_setting_to_b_alone_and_reuses_a(folder, capsys):
  fewer = "--set=num_experts_per_tok=1"
  timing = "--depth=0", "--max_tokens=2", "--json"
  run(folder, "--data={}/text.txt", fewer, *timing, "--repeats=1", "--plot={}/plot.png")
  live = json.loads(capsys.readouterr().out)
  assert not live["same_bits"] and live["kl_mean"] > 0 and live["expert_agreement"] == 0.5
  assert live["positions"] == len("größe <|im_end|>\n".encode()) + 45
  assert [path.name for path in folder.glob("plot.*")] == ["plot.png"]

  run(folder, "--data={}/text.txt", "--save={}/saved", "--repeats=0")
  run(folder, "--baseline={}/saved", fewer, *timing)
  assert json.loads(capsys.readouterr().out) == live | dict.fromkeys(
    ("speed", "replies", "same_replies")
  )
  run(folder, "--data={}/text.txt", "--against={}/a", "--repeats=0")
  assert "the same at all" in capsys.readouterr().out


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ("--data={}/text.txt", "say what B is"),
    ("--against={}/a", "give either --data"),
    ("--data={}/text.txt --against={}/other_ids", "token ids"),
    ("--data={}/text.txt --against_flags=--dept=0", "in --against_flags"),
    ("--data={}/text.txt --against=x.py --idea=y.py", "so does --idea"),
    ("--data={}/text.txt --save={}/a", "neither an empty folder nor a baseline"),
    ("--data={}/text.txt --against={}/a --plot=x.svg", ".png or .pdf"),
    ("--baseline={}/a", "not a saved baseline"),
    ("--baseline={}/a --limit=3", "takes no --limit"),
  ],
)
def test_the_command_names_what_is_wrong(folder, flags, cause, capsys):
  with pytest.raises(SystemExit, match="1"):
    run(folder, *flags.split())
  assert cause in capsys.readouterr().err


def test_replies_that_differ_are_scored_and_come_first(tmp_path):
  lax = fnx.Engine(tiny_weights(), parts=fnx.Parts(acceptance=lambda window: window.drafts))
  tokens, settings = some_tokens(20), {"max_tokens": 16}
  report = compare(tiny_engine(), lax, tokens, repeats=1, settings_a=settings, settings_b=settings)
  assert report.same_bits and next(iter(report.as_json().items())) == ("same_replies", False)
  for engine, loss in ((tiny_engine(), report.replies.loss_a), (lax, report.replies.loss_b)):
    reply = engine.generate(tokens, stop_tokens=[], logprobs=0, **settings)
    assert loss == pytest.approx(-np.mean(reply.logprobs))
  assert report.replies.loss_b > report.replies.loss_a + 0.5
  assert str(report).startswith("Replies: 2 of B's 2 differ from A's. Scored by A, their loss")
  assert "Bits: the same" not in str(report)
  save_baseline(tmp_path, tiny_engine(), tokens, repeats=1, settings=settings)
  assert "a model favours its own" in str(compare(tmp_path, lax, settings_b=settings))
  assert str(compare(tiny_engine(), lax, tokens, repeats=0)).startswith("Replies: none were")


def test_sizes_are_those_of_the_arrays():
  report = compare(tiny_engine(), tiny_engine("bfloat16"), some_tokens(20), repeats=0)
  weights = sum(x.size for x in jax.tree.leaves(tiny_weights().params))
  assert (report.bytes_a["weights"], report.bytes_b["weights"]) == (4 * weights, 2 * weights)
  assert report.bytes_a["table"] == sum(x.nbytes for x in tiny_weights().table.shards[0])
  assert report.bytes_b["state"] < report.bytes_a["state"]
  assert "n-gram table" in str(report)
