"""Records the test suite's fixture from transformers: `python -m tests.parity.record`."""

from pathlib import Path

import numpy as np
import transformers

from tests.parity import peer

if __name__ == "__main__":
  folder, tokens = Path(__file__).parents[1] / "fixtures/transformers", peer.example_tokens()
  peer.write_random_checkpoint(folder)
  np.savez_compressed(
    folder / "expected.npz",
    tokens=tokens,
    logits=peer.logits(folder, tokens),
    logits_bfloat16=peer.logits(folder, tokens, "bfloat16"),
    transformers_version=transformers.__version__,
  )
