"""The blocks of a layer. Those with a past keep it in plain lists."""

import collections
import math

import numpy as np

from fnx.reference.maths import Module, Position, best, rms_normalise, rope, sigmoid, silu, softmax


def mix(module: Module, streams: np.ndarray) -> np.ndarray:
  normed = module.norm("hc_norm", streams)
  low = silu(module.linear("input_mix_weight_down", normed.ravel()) / len(streams))
  gates = sigmoid(module.linear("input_mix_weight_up", low)).reshape(streams.shape)
  return (gates * normed).mean(axis=0)


def inject(module: Module, streams: np.ndarray, output: np.ndarray) -> np.ndarray:
  gates = module.linear("block_inject_weight", module.norm("hc_norm", streams).ravel())
  return streams + np.outer(2 * sigmoid(gates / len(streams)), output)


def mixture_of_experts(
  module: Module, xs: list[np.ndarray]
) -> tuple[list[np.ndarray], list[float]]:
  """Each token's output, and the margin by which its routing was decided."""
  outputs = []
  margins = []
  users = collections.defaultdict(list)  # by expert, so that each is read once
  for x in xs:
    logits = module.linear("gate", x)
    chosen, margin = best(logits, module.config.num_experts_per_tok)
    shares = softmax(logits[chosen]) if module.config.norm_topk_prob else softmax(logits)[chosen]
    shared = module["shared_expert"]
    hidden = silu(shared.linear("gate_proj", x)) * shared.linear("up_proj", x)
    out = shared.linear("down_proj", hidden) * sigmoid(module.linear("shared_expert_gate", x))
    outputs.append(out)
    margins.append(margin)
    for expert, share in zip(chosen, shares, strict=True):
      users[expert].append((x, share, out))
  for expert in sorted(users):
    gate_up = module.tensor("experts.gate_up_proj", expert)
    down = module.tensor("experts.down_proj", expert)
    for x, share, out in users[expert]:
      gate, up = np.split(gate_up @ x, 2)
      out += share * (down @ (silu(gate) * up))
  return outputs, margins


class DeltaNet:
  def __init__(self, module: Module) -> None:
    self.module = module
    config = module.config
    self.inputs: list[np.ndarray] = []
    self.memory = np.zeros(
      (config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
    )

  def step(self, x: np.ndarray, _: Position) -> tuple[np.ndarray, float]:
    module = self.module
    config = self.module.config
    heads, key_dim, value_dim = self.memory.shape
    self.inputs.append(module.linear("in_proj_qkv", x))
    mixed = module.convolve("conv1d", self.inputs, dilation=1)
    queries, keys = mixed[: -heads * value_dim].reshape(2, -1, key_dim)
    values = mixed[-heads * value_dim :].reshape(heads, value_dim)
    steps = np.logaddexp(0, module.linear("in_proj_a", x) + module.tensor("dt_bias"))
    decays = np.exp(-np.exp(module.tensor("A_log")) * steps)
    betas = sigmoid(module.linear("in_proj_b", x))

    outputs = np.empty_like(values)
    for head, memory in enumerate(self.memory):
      query, key = (of[head * len(keys) // heads] for of in (queries, keys))
      query = query / math.sqrt(query @ query + 1e-6)
      key = key / math.sqrt(key @ key + 1e-6)
      memory *= decays[head]
      memory += np.outer(key, betas[head] * (values[head] - key @ memory))
      outputs[head] = query @ memory / math.sqrt(key_dim)

    gates = module.linear("in_proj_z", x).reshape(values.shape)
    gates = sigmoid(gates) if config.output_gate_type == "sigmoid" else silu(gates)
    outputs = rms_normalise(outputs, config.rms_norm_eps) * module.tensor("norm.weight") * gates
    return module.linear("out_proj", outputs.ravel()), math.inf


class Attention:
  def __init__(self, module: Module) -> None:
    self.module = module
    self.keys: list[np.ndarray] = []
    self.values: list[np.ndarray] = []
    self.positions: list[Position] = []
    self.open_block: list[np.ndarray] = []
    self.pooled: list[np.ndarray] = []

  def step(self, x: np.ndarray, position: Position) -> tuple[np.ndarray, float]:
    """The output, and the margin by which selection was decided."""
    module = self.module
    config = self.module.config
    self.positions.append(position)
    width = config.head_dim
    queries, gates = np.split(module.linear("q_proj", x).reshape(-1, 2 * width), 2, axis=1)
    queries = rope(config, module.norm("q_norm", queries), position)
    key = module.norm("k_norm", module.linear("k_proj", x).reshape(-1, width))
    self.keys.append(rope(config, key, position))
    self.values.append(module.linear("v_proj", x).reshape(-1, width))

    visible, margin = self._select(x, position)
    keys, values = (np.array([past[i] for i in visible]) for past in (self.keys, self.values))
    outputs = np.empty_like(queries)
    for head, query in enumerate(queries):
      group = head * len(key) // len(queries)
      outputs[head] = softmax(keys[:, group] @ query / math.sqrt(width)) @ values[:, group]
    return module.linear("o_proj", (outputs * sigmoid(gates)).ravel()), margin

  def _select(self, x: np.ndarray, position: Position) -> tuple[list[int], float]:
    indexer = self.module["indexer"]
    config = self.module.config
    size = config.indexer_compress_ratio
    width = config.indexer_head_dim
    projected = indexer.linear("index_qk_proj", x).reshape(-1, width)
    queries = rope(config, indexer.norm("q_layernorm", projected[:-1]), position)
    self.open_block.append(projected[-1])
    if len(self.open_block) == size:
      pooled = indexer.norm("k_layernorm", np.mean(self.open_block, axis=0))
      self.pooled.append(rope(config, pooled, self.positions[-size]))
      self.open_block = []

    matches = np.reshape(self.pooled, (-1, width)) @ queries.T / math.sqrt(width)
    scores = np.maximum(matches, 0).sum(axis=1)
    blocks, margin = best(scores, config.indexer_budget // size)
    if margin == 0 and scores[blocks[-1]] == 0:
      # Blocks that ReLU zeroed tie in any precision, unless a match was nearly positive.
      margin = float(-matches[scores == 0].max())
    visible = [block * size + i for block in sorted(blocks) for i in range(size)]
    return [*visible, *range(len(self.pooled) * size, len(self.keys))], margin
