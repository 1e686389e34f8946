"""Fine-tuning on a frozen, quantised trunk."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from fnx import FnxError
from fnx.ple import pack
from fnx.ple.hashing import with_blank_history
from fnx.train import Recipe, tune
from fnx.train.tuner import Tuner
from fnx.weights import Checkpoint, convert, read, read_table, save
from tests.quantised_packs import CONFIG, write_pack
from tests.support import FIXTURES, assert_same_bits, some_tokens

TEXT = np.tile(some_tokens(9), 70)
RECIPE = Recipe(steps=6, batch=1, window=12, learning_rate=0.01)
SHALLOW = dataclasses.replace(CONFIG, layer_types=("linear_attention",))


def changed(base, tuned):
  before, after = (
    {n: np.asarray(x) for n, x in read(f, dtype="float32").tensors().items()} for f in (base, tuned)
  )
  return {name for name in before if not np.array_equal(before[name], after[name])}


def test_tuning_the_head_lowers_its_loss_and_changes_nothing_else(tmp_path):
  write_pack(tmp_path / "base", "mlx", SHALLOW)
  report = tune(tmp_path / "base", "mtp", TEXT, tmp_path / "run", RECIPE)
  before, after = report["held_out_before"], report["held_out"]
  assert after["draft"] < before["draft"] and after["next_token"] == before["next_token"]
  names = changed(tmp_path / "base", tmp_path / "run/model")
  assert "mtp.layers.0.mlp.experts.down_proj" in names
  assert all(name.startswith("mtp.") for name in names)


def test_tuning_the_table_touches_only_the_rows_read_and_resumes(tmp_path, monkeypatch):
  base, model = tmp_path / "home/base", tmp_path / "home/run/model"
  base.parent.mkdir()
  write_pack(base, "mlx", dataclasses.replace(SHALLOW, mtp_num_hidden_layers=0))
  source, advance = (base / "model.safetensors").read_bytes(), Tuner.advance
  report = tune(base, "ple", TEXT, model.parent, RECIPE)
  assert report["held_out"]["next_token"] < report["held_out_before"]["next_token"]
  assert (base / "model.safetensors").read_bytes() == source
  assert all(".ple." in name for name in changed(base, model))

  old, new = read_table(base), read_table(model)
  ids, windows = np.arange(len(old.stored[0])), np.lib.stride_tricks.sliding_window_view(TEXT, 12)
  moved = ids[(old.values(ids) != new.values(ids)).any(1)]
  assert set(moved) <= set(old.hashes[0].row_ids(with_blank_history(CONFIG, windows)).ravel())
  assert 0 < len(moved) == report["tuned_rows"] < len(ids)

  with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
    patch.setattr(Tuner, "advance", lambda self, i, x: advance(self, i, x) if i < 5 else 1 / 0)
    tune(base, "ple", TEXT, tmp_path / "resumed", RECIPE, save_every=4)
  assert tune(base, "ple", TEXT, tmp_path / "resumed", RECIPE) == report
  assert not changed(model, tmp_path / "resumed/model")
  with pytest.raises(FnxError, match="another steps"):
    tune(base, "ple", TEXT, model.parent, dataclasses.replace(RECIPE, steps=7))

  pack(new, tmp_path / "rows")
  save(read(model), tmp_path / "saved")
  convert(Checkpoint(model, dtype="float32"), tmp_path / "converted")
  moved_home = shutil.move(tmp_path / "home", tmp_path / "moved") / "run/model"
  copies = (
    read_table(moved_home, table_file=tmp_path / "rows"),
    *map(read_table, (tmp_path / "saved", tmp_path / "converted")),
  )
  for table in copies:
    assert_same_bits(table.values(ids), new.values(ids))
  write_pack(tmp_path / "moved/base", "fp8", SHALLOW)
  with pytest.raises(FnxError, match="tuned from another checkpoint"):
    read(moved_home)


def test_the_first_format_of_a_tuned_model_still_opens():
  assert changed(FIXTURES / "orbax_v2", FIXTURES / "tuned_v1")


@pytest.mark.parametrize("version", [1, 2])
def test_a_tuning_run_of_every_stored_format_resumes(version, tmp_path, caplog):
  out = shutil.copytree(FIXTURES / f"tuning_v{version}", tmp_path / "run")
  run = json.loads((out / "run.json").read_text())
  run["settings"]["model"][0] = base = str(FIXTURES.resolve() / run["settings"]["model"][0])
  (out / "run.json").write_text(json.dumps(run))
  report = tune(base, "ple", TEXT, out, Recipe(steps=4, batch=1, window=12))
  assert "Resuming from step 2" in caplog.text
  assert report["held_out"]["next_token"] < run["before"]["next_token"]
