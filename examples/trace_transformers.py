"""Writes a trace from transformers, to compare with `fnx trace`. It does not import fnx.

python examples/trace_transformers.py CHECKPOINT TOKENS.npy OUT.safetensors [IMAGE...]
"""

import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import save_file
from transformers import Qwen4ExpForConditionalGeneration
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling


def model_inputs(
  checkpoint: str, config: Any, tokens: np.ndarray, images: Sequence[Image.Image]
) -> dict[str, Any]:
  """`tokens` have one pad for each image."""
  ids = torch.tensor(tokens).long()
  if not images:
    return {"input_ids": ids[None]}
  processor: Any = Qwen2VLImageProcessorPil.from_pretrained(checkpoint)
  inputs = dict(processor(images=images, return_tensors="pt"))
  repeats = torch.ones_like(ids)
  repeats[ids == config.image_token_id] = (
    inputs["image_grid_thw"].prod(1) // processor.merge_size**2
  )
  ids = ids.repeat_interleave(repeats)[None]
  return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).long()}


def trace(
  checkpoint: str, tokens: np.ndarray, images: Sequence[Image.Image] = ()
) -> dict[str, np.ndarray]:
  model = Qwen4ExpForConditionalGeneration.from_pretrained(
    checkpoint, dtype=torch.float32, experts_implementation="eager"
  )
  block = model.config.text_config.indexer_compress_ratio
  budget = model.config.text_config.indexer_budget
  arguments = model_inputs(checkpoint, model.config, tokens, images)
  found = {"tokens": arguments["input_ids"][0].numpy()}

  def keep(name: str, value: Any) -> None:
    rows = len(value if name.startswith("model.visual.") else found["tokens"])
    found[name] = value.reshape(rows, -1).contiguous().numpy().copy()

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
  if images:
    found["image_indices"] = np.flatnonzero(arguments["mm_token_type_ids"])
    keep("model.visual.pixel_values", arguments["pixel_values"])
  select = modeling.select_topk_indices  # made to break ties as fnx does
  with (
    torch.inference_mode(),
    mock.patch.object(modeling, "select_topk_indices", lambda *args: select(*args, True)),
  ):
    model.eval()(**arguments)
  return found


if __name__ == "__main__":
  if len(sys.argv) < 4:
    sys.exit(__doc__)
  pictures = [Image.open(path) for path in sys.argv[4:]]
  save_file(trace(sys.argv[1], np.load(sys.argv[2]).ravel(), pictures), sys.argv[3])
