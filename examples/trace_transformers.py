"""Writes a trace from transformers, to compare with `fnx trace`. It does not import fnx.

python examples/trace_transformers.py CHECKPOINT TOKENS.npy OUT.safetensors
"""

import sys
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import Qwen4ExpForConditionalGeneration
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling


def trace(checkpoint: str, tokens: np.ndarray) -> dict[str, np.ndarray]:
  model = Qwen4ExpForConditionalGeneration.from_pretrained(
    checkpoint, dtype=torch.float32, experts_implementation="eager"
  )
  block = model.config.text_config.indexer_compress_ratio
  budget = model.config.text_config.indexer_budget
  found = {"tokens": tokens}

  def keep(name: str, value: Any) -> None:
    found[name] = value.reshape(len(tokens), -1).contiguous().numpy().copy()

  def watch(name: str, module: Any) -> None:
    def hook(_: Any, inputs: Any, output: Any) -> None:
      if name.endswith(".mlp.gate"):
        keep(name, output[0])
        keep(f"{name}.experts", output[2])
      elif name.endswith(".indexer"):  # it returns token indices, and -1 for an empty slot
        keep(f"{name}.blocks", output[..., :budget:block] // block)
      elif name.endswith(".ngram_embedding"):
        keep(name.replace("ngram_embedding", "row_ids"), inputs[0])
      elif isinstance(output, torch.Tensor) and not name.endswith(("k_layernorm", "act_fn")):
        keep(name, output)  # `fnx diff` ignores the names that it does not know

    module.register_forward_hook(hook)

  for name, module in model.named_modules():
    watch(name, module)
  select = modeling.select_topk_indices  # made to break ties as fnx does
  with (
    torch.inference_mode(),
    mock.patch.object(modeling, "select_topk_indices", lambda *args: select(*args, True)),
  ):
    model.eval()(torch.tensor(tokens).long()[None])
  return found


if __name__ == "__main__":
  if len(sys.argv) != 4:
    sys.exit(__doc__)
  save_file(trace(sys.argv[1], np.load(sys.argv[2]).ravel()), sys.argv[3])
