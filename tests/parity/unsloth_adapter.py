"""Writes an adapter with Unsloth's own expert layers and saving, and beside it their logits.

Unsloth patches transformers and peft for good, so this runs in a process of its own.
"""

import sys

import numpy as np
import peft
import torch
from unsloth_zoo.temporary_patches import moe_utils, qwen4_exp

from tests.parity import peer

base, folder = sys.argv[1:]
qwen4_exp.patch_qwen4_exp()
moe_utils.patch_param_wrapper_for_moe()
stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=stacks)
model = peft.get_peft_model(peer.load(base), config)
with torch.no_grad():
  for weight in (weight for weight in model.parameters() if weight.requires_grad):
    weight.normal_(0, 0.1)
  logits = peer.run(model, peer.example_tokens()).numpy()
model.save_pretrained(folder)
np.save(f"{folder}/logits.npy", logits)
