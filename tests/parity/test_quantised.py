"""FP8 and NVFP4 packs against transformers, which is given their values worked out by hand."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import fnx
from fnx.weights import Checkpoint, convert
from tests.parity import peer
from tests.quantised_packs import write_pack
from tests.support import some_tokens


@pytest.mark.parametrize("layout", ["fp8", "nvfp4"])
def test_a_quantised_pack_gives_the_logits_of_its_values(layout, tmp_path):
  values, tokens = write_pack(tmp_path / "pack", layout), some_tokens(60)
  # Only the config of this copy is kept: its tensors are replaced by the builder's own values.
  convert(Checkpoint(tmp_path / "pack", dtype="float32"), tmp_path / "plain")
  (file,) = (tmp_path / "plain").glob("*.safetensors")
  save_file(values, file, metadata={"format": "pt"})
  ours = fnx.load(tmp_path / "pack", dtype="float32").score(tokens)
  np.testing.assert_allclose(ours, peer.logits(tmp_path / "plain", tokens), rtol=0, atol=1e-4)
