import dataclasses
import functools
import hashlib
import json
import shutil

import jax
import numpy as np
import pytest

import fnx
from fnx.cli import main
from fnx.storage import staging
from fnx.train import Recipe, corpus, held_out_documents, run, train
from fnx.train.learner import Learner
from fnx.weights import Checkpoint, read
from tests.support import FIXTURES, TINY, largest_data_file, spoil, tiny

RECIPE = Recipe(config=tiny(vocab_size=280), steps=40, batch=2, window=24, learning_rate=0.01)
TEXT = "".join(f"def add_{i}(x):\n    return x + {i}\n\n" for i in range(120))


@pytest.fixture(scope="module", autouse=True)
def one_compilation():
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(run, "Learner", functools.cache(Learner))
    yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  root = tmp_path_factory.mktemp("train")
  (root / "data").mkdir()
  (root / "data/code.py").write_text(TEXT)
  return root / "data", root / "run", train(root / "data", root / "run", RECIPE, save_every=25)


def test_training_lowers_the_held_out_loss_of_trunk_and_head(trained):
  _, out, report = trained
  assert report["held_out"]["next_token"] < 0.6 * np.log(280)
  assert report["held_out"]["draft"] < 0.7 * np.log(280)
  assert json.loads((out / "report.json").read_text()) == report


def test_the_saved_model_is_the_one_that_was_trained(trained):
  data, out, report = trained
  engine = fnx.load(out / "model", dtype="float32")
  tokens = np.array([*engine.encode(held_out_documents(data, RECIPE)[0]), 0])
  losses = [
    -np.asarray(jax.nn.log_softmax(engine.score(window[:-1])))[np.arange(24), window[1:]].mean()
    for window in corpus.held_out_windows(tokens, 24)
  ]
  assert np.mean(losses) == pytest.approx(report["held_out"]["next_token"], abs=0.05)


def test_every_tensor_gets_a_gradient_the_indexer_and_the_table_included():
  learner = run.Learner(RECIPE)
  batches = np.random.default_rng(0).integers(280, size=(1, 2, 25), dtype=np.int32)
  learner.begin()
  learner.advance(0, batches)
  first_moments = learner.progress["optimiser"][1][0].mu
  assert len(first_moments["tables"]) == 1
  assert [
    path for path, moment in jax.tree.leaves_with_path(first_moments) if not np.any(moment)
  ] == []


def test_a_resumed_run_ends_with_the_same_bits(trained, tmp_path, caplog):
  data, out, _ = trained
  resumed = shutil.copytree(out, tmp_path / "run", ignore=shutil.ignore_patterns("model", "40"))
  (tmp_path / "config.json").write_text(json.dumps(RECIPE.config.to_dict()))
  settings = ["--steps=40", "--batch=2", "--window=24", "--learning_rate=0.01", "--save_every=7"]
  main(
    ["train", f"--data={data}", f"--out={resumed}", f"--config={tmp_path}/config.json", *settings]
  )
  assert "Resuming from step 25" in caplog.text
  expected = read(out / "model").tensors()
  for name, tensor in read(resumed / "model").tensors().items():
    assert tensor.tobytes() == expected[name].tobytes(), name


@pytest.mark.parametrize("damage", ["a cut", "a bit"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, trained, tmp_path, caplog):
  data, out, report = trained
  copy = shutil.copytree(out, tmp_path / "run")
  spoil(largest_data_file(copy / "checkpoints/40"), damage)
  assert train(data, copy, RECIPE, save_every=25) == report
  assert "Falling back" in caplog.text and "Resuming from step 25" in caplog.text
  for step in (25, 40):
    spoil(largest_data_file(copy / f"checkpoints/{step}"), damage)
  with pytest.raises(fnx.FnxError, match="no checkpoint is whole"):
    train(data, copy, RECIPE)


def test_a_second_process_is_kept_out_of_a_run(trained):
  with staging.locked(trained[1]), pytest.raises(fnx.FnxError, match="another process"):
    train(*trained[:2], RECIPE)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_every_stored_format_resumes(version, trained, tmp_path, caplog):
  out = shutil.copytree(FIXTURES / f"training_v{version}", tmp_path / "run")
  expected = json.loads((out / "report.json").read_text())["held_out"]
  config = Checkpoint(FIXTURES / "training_v1/model").config
  config = dataclasses.replace(config, eos_token_id=TINY.eos_token_id)
  report = train(trained[0], out, Recipe(config=config, steps=4, batch=1, window=12))
  assert "Resuming from step 2" in caplog.text
  assert report["held_out"] == pytest.approx(expected, abs=1e-4)  # another machine made them


def test_a_run_is_not_resumed_with_another_recipe(trained):
  with pytest.raises(fnx.FnxError, match="another batch"):
    train(*trained[:2], dataclasses.replace(RECIPE, batch=3))
  rope = dataclasses.replace(RECIPE.config.rope_parameters, rope_theta=7)
  config = dataclasses.replace(RECIPE.config, rope_parameters=rope)
  with pytest.raises(fnx.FnxError, match="another rope_parameters"):
    train(*trained[:2], dataclasses.replace(RECIPE, config=config))


def test_files_as_windows_saves_them_read_like_clean_ones(tmp_path):
  (tmp_path / "a.txt").write_bytes("\ufeffé one\r\ntwo\r\n".encode())
  (tmp_path / ".DS_Store").write_bytes(b"\xff")
  (tmp_path / "empty.txt").touch()
  assert corpus.read_text(tmp_path, RECIPE).documents() == ["é one\ntwo\n"]


def test_held_out_text_is_disjoint_from_training_text_and_nothing_is_lost(tmp_path):
  for name, document in {"a": TEXT[:1000], "b": TEXT[1000:3500], "c": TEXT[3500:3550]}.items():
    (tmp_path / name).write_text(document)
  text = corpus.read_text(tmp_path, RECIPE)
  training, held_out = (part.documents() for part in corpus.hold_out(text))
  assert "".join(training + held_out) == "".join(text.documents())
  assert len("".join(held_out)) == 107


@pytest.mark.parametrize("size", [17, 64, 1000])
def test_a_text_that_is_read_in_pieces_has_the_tokens_and_the_digest_of_the_whole(
  size, tmp_path, monkeypatch
):
  monkeypatch.setattr(corpus, "_CHARACTERS_AT_ONCE", size)
  (tmp_path / "a").write_text(TEXT)
  (tmp_path / "b").write_text("\u5929\u5730\u3002\u4eba\uff0c caf\u00e9  it's\n\n\n  x1 " * 40)
  documents = [path.read_text() for path in corpus.list_files(tmp_path, RECIPE)]
  text = corpus.read_text(tmp_path, RECIPE)
  assert len(text.pieces) > 4 and text.documents() == documents
  assert text.digest() == hashlib.sha256("\0".join(documents).encode()).hexdigest()
  tokenizer = corpus.train_tokenizer(text, 330)
  assert tokenizer.to_str() == corpus.train_tokenizer(documents, 330).to_str()
  for part in corpus.hold_out(text):
    whole = [token for each in part.documents() for token in (*tokenizer.encode(each).ids, 0)]
    assert corpus.encode(tokenizer, part).tolist() == whole


@pytest.mark.parametrize(
  ("content", "cause"),
  [(b"", "no text"), (b"short", "too little text"), (b"caf\xe9", r"a\.txt is not UTF-8")],
)
def test_a_bad_corpus_is_refused_before_anything_is_written(content, cause, tmp_path):
  (tmp_path / "a.txt").write_bytes(content)
  with pytest.raises(fnx.FnxError, match=cause):
    train(tmp_path, tmp_path / "run", RECIPE)
  assert not (tmp_path / "run").exists()
