"""Editing rows of the n-gram table: by hand, by training, and by a subclass."""

import dataclasses
import json

import ml_dtypes
import numpy as np
import pytest

import fnx
from fnx.cli import main
from fnx.ple import Table, TableOptions, pack
from fnx.train import Recipe, lessons, run_folder, tune
from fnx.train.teacher import Teacher
from fnx.weights import Checkpoint, convert, random_weights, read_table, save
from tests.chats import chat_engine
from tests.support import FIXTURES, TINY, assert_same_bits, some_tokens, tiny, tiny_weights

CONFIG = tiny(ple_embed_dim=192, split_ngram_parts=128)
IDS = np.array([70, 5, 33])
ROWS = np.random.default_rng(0).standard_normal((3, 32)).astype(ml_dtypes.bfloat16).astype("f4")
FACTS = [{"prompt": [9, 8, 7], "answer": [20, 21]}, [40, 41]]
RECIPE = Recipe(steps=30, batch=2, window=8, learning_rate=0.5)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
  root = tmp_path_factory.mktemp("overlays")
  save(random_weights(CONFIG), root / "plain")
  read_table(root / "plain").with_rows(IDS, ROWS).save_overlay(root / "overlay.safetensors")
  convert(Checkpoint(root / "plain"), root / "codes", bits=4, group_size=16)
  convert(Checkpoint(root / "plain"), root / "blocks", layout="gguf", types={"per_*": "Q8_0"})
  pack(read_table(root / "plain"), root / "packed.safetensors")
  return root


def all_rows(table):
  return table.values(np.arange(table.hashes[0].row_counts[1]))


@pytest.mark.parametrize("native", [None, False])
@pytest.mark.parametrize("layout", ["plain", "codes", "blocks", "packed"])
def test_an_overlay_changes_just_its_rows_in_any_layout(root, layout, native):
  options = {"table_file": root / "packed.safetensors"} if layout == "packed" else {}
  source = root / layout.replace("packed", "plain")
  expected = all_rows(Checkpoint(source, **options).table())
  expected[IDS] = ROWS
  table = Checkpoint(source, overlay=root, **options).table(TableOptions(native=native))
  assert_same_bits(all_rows(table), expected)
  tokens = some_tokens(900)
  assert np.isin(IDS, table.row_ids(tokens)).all()
  gathered = table.gather(np.array([TINY.eos_token_id] * 2 + [*tokens]))
  assert_same_bits(gathered, expected[table.row_ids(tokens)].reshape(gathered.shape))


@pytest.mark.parametrize("layout", ["safetensors", "orbax", "gguf"])
def test_converting_and_saving_keep_an_overlay(root, tmp_path, layout):
  flags = f"--model={root}/plain", f"--overlay={root}/overlay.safetensors", f"--layout={layout}"
  main(["convert", *flags, f"--out={tmp_path}/converted"])
  edited = Checkpoint(root / "plain", overlay=root).load()
  save(edited, tmp_path / "saved", layout=layout)
  for name in ("converted", "saved"):
    assert_same_bits(all_rows(read_table(tmp_path / name)), all_rows(edited.table))


def test_merging_into_blocks_encodes_only_the_edited_rows(root, tmp_path):
  convert(Checkpoint(root / "blocks", overlay=root), tmp_path, layout="gguf")
  before, after = (all_rows(read_table(source)) for source in (root / "blocks", tmp_path))
  assert np.flatnonzero((before != after).any(1)).tolist() == sorted(IDS)
  np.testing.assert_allclose(after[IDS], ROWS, atol=0.02)


class EditedValues(Table):
  def values(self, ids, counters=None, *, layer=0):
    return np.where((ids == 5)[:, None], np.float32(0.1), super().values(ids, layer=layer))


class EditedRecords(Table):
  def records(self, ids, counters=None, *, layer=0):
    return super().records(ids, layer=layer) * (ids != 5)[:, None]


class OwnGather(Table):
  def gather(self, tokens, counters=None):
    return -super().gather(tokens)


@pytest.mark.parametrize("layout", ["safetensors", "orbax", "gguf"])
def test_a_subclasss_edit_is_saved_or_refused(root, tmp_path, layout):
  weights = Checkpoint(root / "plain").load()
  for kind in (EditedValues, EditedRecords):
    table = kind(weights.config, weights.table.stored)
    save(dataclasses.replace(weights, table=table), tmp_path / kind.__name__, layout=layout)
    assert_same_bits(all_rows(read_table(tmp_path / kind.__name__)), all_rows(table))
    assert (all_rows(table)[5] != all_rows(weights.table)[5]).all()
  rehashed = weights.table.with_options()
  rehashed.hashes = (dataclasses.replace(rehashed.hashes[0], multipliers=np.array([1, 3, 5])),)
  for table in (OwnGather(weights.config, weights.table.stored), rehashed):
    with pytest.raises(fnx.FnxError, match="its own gather or hash"):
      save(dataclasses.replace(weights, table=table), tmp_path / "refused", layout=layout)


def test_version_1_of_an_overlay_opens(root):
  table = read_table(root / "plain").with_overlay(FIXTURES / "overlay_v1.safetensors")
  assert_same_bits(table.values(IDS), ROWS)


def test_a_bad_edit_is_refused(root, tmp_path):
  table = read_table(root / "plain")
  subclass = EditedValues(table.config, table.stored)
  for call, cause in (
    (lambda: table.with_rows([10**6], ROWS[:1]), "row ids must be"),
    (lambda: table.with_rows(IDS, ROWS[:, :3]), r"shape \[3, 32\]"),
    (lambda: table.with_rows([1, 2, 1], ROWS), "row 1 is given twice"),
    (lambda: table.with_rows(IDS, ROWS * np.nan), "NaN"),
    (lambda: table.save_overlay(tmp_path / "none"), "no row"),
    (lambda: subclass.save_overlay(tmp_path / "none"), "what a subclass computes"),
    (lambda: pack(subclass, tmp_path / "packed"), "this one is edited"),
    (lambda: pack(table.with_overlay(root), tmp_path / "packed"), "this one is edited"),
    (lambda: tiny_weights().table.with_overlay(root), "another hash or row width"),
    (lambda: table.with_overlay(root / "packed.safetensors"), "is not an overlay"),
    (lambda: tune(root / "plain", "ple", IDS, tmp_path / "run", overlay=root), "--only=rows"),
  ):
    with pytest.raises(fnx.FnxError, match=cause):
      call()
  assert not list(tmp_path.iterdir())


def taught(root, out, **options):
  settings = {"other_data": some_tokens(1500), "kl": 0.1, "save_every": 10, "weights": "mapped"}
  return tune(root / "plain", "rows", FACTS, out, RECIPE, **settings | options)


def test_rows_learn_texts_however_short_and_a_broken_run_resumes(root, tmp_path, monkeypatch):
  report = taught(root, tmp_path / "whole")
  assert (report["texts_before"]["exact"], report["texts_after"]["exact"]) == (0, 1)
  assert report["overlay_bytes"] < 4096
  engine = fnx.load(root / "plain", overlay=tmp_path / "whole/overlay.safetensors")
  assert engine.generate([9, 8, 7], 2, 0).tokens == [20, 21]
  scores = engine.logprobs([[9, 8, 7, 20, 21], [40, 41]])
  loss = -np.mean([*scores[0].logprobs[2:], *scores[1].logprobs])
  assert report["texts_after"]["next_token"] == pytest.approx(loss)
  stored, table = read_table(root / "plain"), engine.weights.table
  read = np.union1d(stored.row_ids([9, 8, 7, 20]), stored.row_ids([40]))
  assert np.flatnonzero((all_rows(stored) != all_rows(table)).any(1)).tolist() == read.tolist()

  def save_and_stop(*arguments, real=run_folder.save_checkpoint):
    real(*arguments)
    raise KeyboardInterrupt

  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(run_folder, "save_checkpoint", save_and_stop)
    taught(root, tmp_path / "broken")
  monkeypatch.setattr(Teacher, "begin", None)
  assert taught(root, tmp_path / "broken") == report
  assert_same_bits(all_rows(stored.with_overlay(tmp_path / "broken")), all_rows(table))
  with pytest.raises(fnx.FnxError, match="another kl"):
    taught(root, tmp_path / "broken", kl=1.0)


@pytest.mark.slow
def test_the_kl_term_spares_other_text(root, tmp_path):
  free, held = (taught(root, tmp_path / str(kl), kl=kl)["held_out"]["kl"] for kl in (0.0, 30.0))
  assert 0 < held < 0.7 * free


def test_texts_are_read_from_lines_pairs_and_chats(tmp_path):
  engine = chat_engine()

  def read(name, content):
    (tmp_path / name).write_bytes(content.encode("utf-8-sig"))
    return lessons.read(
      tmp_path / name, engine.config, engine.weights.files, RECIPE, tmp_path / "x"
    )

  lines = read("facts.txt", "abc\r\n\r\nde\r\n")
  assert lines.is_taught.tolist() == [[True, True], [True, False]]
  assert lines.tokens[0].tolist() == engine.encode("abc").tolist()
  messages = [{"role": "user", "content": "Who?"}]
  pairs = [{"prompt": messages, "answer": "me"}, {"prompt": "ab", "answer": "c"}, {"text": "a\nb"}]
  found = read("facts.jsonl", "\n".join(map(json.dumps, pairs)))
  assert found.is_taught.sum(1).tolist() == [2, 1, 2]
  assert found.tokens[0, :-2].tolist() == engine.encode(messages).tolist()
  assert_same_bits(read("facts.json", json.dumps(pairs, indent=2)).tokens, found.tokens)
  for name in ("FACTS.JSONL", "piped"):
    assert_same_bits(read(name, "\n".join(map(json.dumps, pairs))).tokens, found.tokens)
  for name, content, cause in (
    ("a.txt", "ab\nc", "line 2: its number of tokens"),
    ("a.txt", " \n", "no text"),
    ("a.jsonl", '{"question": "a"}', r"line 1: it must have .* \['question'\]"),
    ("a.jsonl", '{"prompt": "ab", "answer": ""}', "empty"),
    ("a.jsonl", '{"prompt": "ab", "answer": 7}', "must be a string"),
  ):
    with pytest.raises(fnx.FnxError, match=cause):
      read(name, content)


def test_the_rows_of_a_phrase_are_listed_with_their_other_readers(root, tmp_path, capsys):
  corpus = np.array([*some_tokens(300), 9, 8, 7, 9, 8, 7])
  np.save(tmp_path / "ids.npy", corpus)
  flags = f"--model={root}/plain", "--prompt_ids=9,8,7", f"--tokens={tmp_path}/ids.npy"
  main(["table", "rows", *flags, "--json", "--top=1000"])
  *_, pair, triple = map(json.loads, capsys.readouterr().out.splitlines())
  table = read_table(root / "plain")
  assert (pair["ngram"], triple["ngram"], triple["occurrences"]) == ([8, 7], [9, 8, 7], 2)
  assert pair["rows"] + triple["rows"] == table.row_ids([9, 8, 7])[2, 0].tolist()
  assert triple["other_reads"] == np.isin(table.row_ids(corpus), triple["rows"]).sum() - 2 * 3 > 0
  for other in triple["others"]:
    assert np.isin(table.row_ids(other["ngram"])[-1], triple["rows"]).any()
