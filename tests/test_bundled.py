import re
from pathlib import Path

import pytest

import fnx
from fnx.cli import main


def test_the_bundled_model_is_small_and_has_every_part():
  config = fnx.load().config
  assert set(config.layer_types) == {"linear_attention", "full_attention"}
  assert config.ple_layer_ids and config.mtp_num_hidden_layers
  assert (
    sum(file.stat().st_size for file in Path(fnx.__file__).with_name("bundled").iterdir()) < 12e6
  )


@pytest.mark.optimised
def test_the_demo_drafts_and_agrees_with_serial_and_reference_decoding(capsys):
  main(["demo"])
  printed = capsys.readouterr().out
  assert float(re.search(r"([\d.]+) tokens per round", printed)[1]) > 1.5
  assert re.search(r"[1-9]\d* file reads", printed)
  assert re.search(r"serial decoding: +the same 128 tokens", printed)
  assert re.search(r"reference decoder: +the same 128 tokens", printed)
