"""transformers, as the outside opinion on prompts with images."""

import numpy as np
import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from examples.trace_transformers import model_inputs
from tests.parity import peer

TOWER = {
  "depth": 2,
  "hidden_size": 24,
  "intermediate_size": 19,
  "num_heads": 2,
  "patch_size": 3,
  "num_position_embeddings": 25,
}
# Seven pairs of channels, so that the sections end at different places.
ROPE = {
  "rope_type": "default",
  "rope_theta": 70.0,
  "partial_rotary_factor": 1.0,
  "mrope_section": [4, 2, 1],
}


def write_random_checkpoint(folder, tower=TOWER, processor=None, **changes):
  text = {"rope_parameters": ROPE, "indexer_head_dim": 17, **changes}
  peer.write_random_checkpoint(folder, tower, **text)
  settings = {
    "size": {"shortest_edge": 400, "longest_edge": 1900},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.7],
    "patch_size": tower["patch_size"],
    "temporal_patch_size": tower.get("temporal_patch_size", 2),
    "merge_size": tower.get("spatial_merge_size", 2),
  }
  Qwen2VLImageProcessorPil(**settings | (processor or {})).save_pretrained(folder)


def prompt(images):
  """With one pad for each image, and text between them."""
  text = np.split(peer.example_tokens(36) % 207, [5, 13][:images])
  marked = [peer.MARKS[f"{x}_token_id"] for x in ("vision_start", "image", "vision_end")]
  return np.concatenate([text[0], *(np.append(marked, piece) for piece in text[1:])])


def answers(folder, tokens, pictures, new_tokens=16):
  """The ids with their pads repeated, the logits, and the greedy continuation."""
  model = peer.load(folder).eval()
  inputs = model_inputs(folder, model.config, tokens, list(map(Image.fromarray, pictures)))
  with torch.inference_mode(), peer.stable_ties():
    logits = model(**inputs).logits[0].numpy()
    whole = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=None)
  return inputs["input_ids"][0].numpy(), logits, whole[0, len(logits) :].numpy()


def vectors(folder, picture, dtype):
  inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(images=[picture], return_tensors="pt")
  with torch.inference_mode():
    features = peer.load(folder, dtype).get_image_features(**inputs)
  return features.pooler_output[0].float().numpy()
