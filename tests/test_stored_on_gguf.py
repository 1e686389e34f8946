"""What was stored on a GGUF base, by releases that held its blocks in other ways."""

import json
import shutil

import numpy as np
import pytest

import fnx
from fnx.prefixes import files as prefixes
from fnx.train import Recipe, tune
from fnx.weights import read
from fnx.weights.digests import weights_digest
from tests import gguf_packs
from tests.support import FIXTURES

BASE = FIXTURES / "gguf/m.gguf"
LOW_BITS = FIXTURES / "gguf_low_bits"  # with what was stored while its types were rounded to 8 bits


@pytest.mark.parametrize("weights", ["resident", "mapped"])
def test_a_prefix_cache_opens_and_is_to_be_rebuilt(weights):
  entries = prefixes.read(FIXTURES / "prefixes_v1_gguf", read(BASE, weights=weights), "xla")
  assert [(x.tokens.tolist(), x.arrays) for x in entries] == [([3, 1, 4, 1, 5], {})]


def test_it_opens_beside_a_head_that_was_not_looked_for_but_not_for_other_weights(tmp_path):
  for folder in ("Q4_K", "MTP"):
    (tmp_path / folder).mkdir()
  gguf_packs.write(tmp_path / "MTP/m.gguf")
  (tmp_path / "MTP/m.gguf").unlink()
  weights = read(shutil.copy(BASE, tmp_path / "Q4_K/m-Q4_K.gguf"))
  assert weights.config.mtp_num_hidden_layers
  assert len(prefixes.read(FIXTURES / "prefixes_v1_gguf", weights, "xla")) == 1
  with pytest.raises(fnx.FnxError, match="other weights"):
    prefixes.read(FIXTURES / "prefixes_v1_gguf", read(FIXTURES / "tuned_v1_gguf"), "xla")


def test_a_tuned_model_opens():
  base, tuned = (read(source).tensors() for source in (BASE, FIXTURES / "tuned_v1_gguf"))
  changed = [name for name in base if not np.array_equal(base[name], tuned[name])]
  assert changed and all(".ple." in name for name in changed)


def test_the_third_orbax_format_still_opens_with_the_same_blocks():
  assert weights_digest(read(FIXTURES / "orbax_v3")) == weights_digest(read(BASE))


@pytest.mark.parametrize("weights", ["resident", "mapped"])
def test_a_prefix_cache_of_low_bit_weights_opens(weights):
  entries = prefixes.read(LOW_BITS / "prefixes", read(LOW_BITS / "m.gguf", weights=weights), str)
  assert [(x.tokens.tolist(), x.arrays) for x in entries] == [([3, 1, 4, 1, 5], {})]


def test_a_tuning_run_on_low_bit_weights_resumes_and_its_model_opens(tmp_path, caplog):
  folder = shutil.copytree(LOW_BITS, tmp_path / "moved").resolve()
  base, tuned = (read(folder / name).tensors() for name in ("m.gguf", "run/model"))
  changed = [name for name in base if not np.array_equal(base[name], tuned[name])]
  assert changed and all(".ple." in name for name in changed)
  run = json.loads((folder / "run/run.json").read_text())
  run["settings"]["model"][0] = str(folder / "m.gguf")
  (folder / "run/run.json").write_text(json.dumps(run))
  tune(
    folder / "m.gguf",
    "ple",
    np.arange(630) % 60,
    folder / "run",
    Recipe(steps=1, batch=1, window=8),
  )
  assert "Resuming from step 1" in caplog.text


def test_the_fourth_orbax_format_still_opens_with_the_same_blocks():
  assert weights_digest(read(FIXTURES / "orbax_v4")) == weights_digest(read(LOW_BITS / "m.gguf"))
