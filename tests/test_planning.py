import json

import jax
import pytest

import fnx
from fnx.cli import main
from fnx.engine import plan
from fnx.speculative import Decoder, MtpDrafter
from fnx.weights import PRESETS, Checkpoint
from fnx.weights.tree import nbytes


def test_weights_and_state_are_the_bytes_that_a_run_holds():
  engine, planned = fnx.load(), plan(Checkpoint(), 3000)
  context = Decoder(engine.model, drafter=MtpDrafter(engine.model)).start(1, 4096)
  assert (planned.weights, planned.state) == (nbytes(engine.weights.params), nbytes(context))


def test_a_plan_allocates_nothing_and_follows_its_settings():
  config, before = PRESETS["slice"], nbytes(jax.live_arrays())
  one, four = (plan(config, 2**18, mesh=mesh) for mesh in (1, 4))
  assert one.weights / 4 < four.weights < one.weights / 2 and one.state == four.state
  assert (
    one.rollback
    < plan(config, 9, rollback="replay").rollback
    < plan(config, 9, rollback="slots").rollback
  )
  assert one.scratch == plan(config, 512).scratch < plan(config, 2**18, chunk=999).scratch
  assert nbytes(jax.live_arrays()) < before + 2**16
  with pytest.raises(fnx.FnxError, match="64 experts cannot be spread evenly over 3"):
    plan(config, 9, mesh=3)


def test_the_command_prints_bytes_and_says_whether_they_fit(tmp_path, capsys):
  (tmp_path / "config.json").write_text(json.dumps(PRESETS["slice"].to_dict()))
  main(["plan", f"--model={tmp_path}", "--context=4096", "--device_gib=80", "--json"])
  printed = json.loads(capsys.readouterr().out)
  assert printed["fits"] and printed["total"] == plan(PRESETS["slice"], 4096).total
  with pytest.raises(SystemExit, match="2"):
    main(["plan", "--preset=slice", "--device_gib=2"])
  assert "does not fit" in capsys.readouterr().out


def test_a_run_that_cannot_fit_is_refused_before_loading(monkeypatch, capsys):
  monkeypatch.setattr(Checkpoint, "load", None)
  size = plan(Checkpoint(), 2000).total
  with pytest.raises(fnx.FnxError, match=r"needs .* \(weights .*, state .*, rollback .*, scratch"):
    fnx.load(context=200_000, device_bytes=size)
  with pytest.raises(SystemExit):
    main(["generate", "--prompt=a", "--max_tokens=200000", f"--device_gib={size / 2**30}"])
  assert "this run needs" in capsys.readouterr().err
