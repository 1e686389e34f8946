"""Records the test suite's fixtures from transformers: `python -m tests.parity.record`."""

import numpy as np
import transformers

from tests.parity import peer, peer_images
from tests.pictures import noise
from tests.support import FIXTURES


def record_text(folder):
  tokens = peer.example_tokens()
  peer.write_random_checkpoint(folder)
  np.savez_compressed(
    folder / "expected.npz",
    tokens=tokens,
    logits=peer.logits(folder, tokens),
    logits_bfloat16=peer.logits(folder, tokens, "bfloat16"),
    transformers_version=transformers.__version__,
  )


def record_images(folder):
  """The first picture is shrunk to the largest area, and the second is rounded to whole tokens."""
  peer_images.write_random_checkpoint(folder)
  pictures = [noise(37, 71), noise(29, 17)]
  recorded = {"transformers_version": transformers.__version__}
  for count in (1, 2):
    prompt = peer_images.prompt(count)
    answers = peer_images.answers(folder, prompt, pictures[:count])
    names = (f"{name}{count}" for name in ("picture", "prompt", "tokens", "logits", "greedy"))
    recorded.update(zip(names, (pictures[count - 1], prompt, *answers), strict=True))
  np.savez_compressed(folder / "expected.npz", **recorded)


if __name__ == "__main__":
  record_text(FIXTURES / "transformers")
  record_images(FIXTURES / "transformers_images")
