"""The model of docs/arithmetic.md, a token at a time, for weights that are not quantised."""

import collections

import numpy as np

from tests.twin import ops
from tests.twin.numbers import bfloat16, cos, exp, f32, in_runs, interleaved, log1p, sigmoid, sin


def silu(x):
  return x * sigmoid(x)


def inverse_root(x, count, epsilon):
  return 1 / np.sqrt(interleaved(x * x)[..., None] / count + f32(epsilon))


class Model:
  def __init__(self, config, tensors, is_bfloat16):
    self.config = config
    names = {name: name.removeprefix("model.language_model.") for name in tensors}
    self.tensors = {short.removesuffix(".weight"): tensors[name] for name, short in names.items()}
    self.rounded = bfloat16 if is_bfloat16 else f32
    self.pasts = collections.defaultdict(list)
    self.memories = {}
    self.position = -1

  def weight(self, name):
    return np.asarray(self.tensors[name], f32)

  def linear(self, name, x, expert=...):
    return interleaved(self.weight(name)[expert], self.rounded(x.ravel()))

  def norm(self, name, x):
    offsets = self.weight(name).reshape(-1, x.shape[-1])
    return x * ops.rms(x, self.config.rms_norm_eps) * (1 + offsets)

  def past(self, name, x):
    self.pasts[name].append(x)
    return np.array(self.pasts[name])

  def convolve(self, name, x, dilation=1):
    taps = self.weight(name)[:, 0].T
    span = (len(taps) - 1) * dilation
    inputs = np.pad(self.past(name, x.ravel()), [(span, 0), (0, 0)])[-span - 1 :: dilation]
    return ops.convolution(taps, inputs).reshape(x.shape)

  def rotate(self, x, position):
    width = self.config.rotary_dim
    exponents = (f32(np.arange(0, width, 2)) / width).astype(float)
    angles = f32(position) * (1 / f32(self.config.rope_parameters.rope_theta**exponents))
    a, b, rest = np.split(x, [width // 2, width], -1)
    turned = a * cos(angles) - b * sin(angles), b * cos(angles) + a * sin(angles)
    return np.concatenate([*turned, rest], -1)

  def step(self, token, rows):
    config = self.config
    self.position += 1
    streams = np.tile(self.weight("embed_tokens")[token], (config.hc_count, 1))
    for i, kind in enumerate(config.layer_types):
      at = f"layers.{i}."
      if i + 1 in config.ple_layer_ids:
        streams = self.ple(at + "ple.", streams, rows[config.ple_layer_ids.index(i + 1)])
      mixer = self.delta_net if kind == "linear_attention" else self.attention
      for name, block in (("attn", mixer), ("mlp", self.experts)):
        normed, x = self.mix(own := f"{at}{name}_hyper_connection.", streams)
        gates = self.linear(own + "block_inject_weight", normed)
        streams = streams + 2 * sigmoid(gates / len(streams))[:, None] * block(at, x)
    return self.linear("lm_head", self.mix("hyper_connection_mixer.", streams)[1])

  def mix(self, at, streams):
    normed = self.norm(at + "hc_norm", streams)
    low = silu(self.linear(at + "input_mix_weight_down", normed) / len(streams))
    gates = self.linear(at + "input_mix_weight_up", low).reshape(streams.shape)
    return normed, ops.gated_mean(gates, normed)

  def ple(self, at, streams, rows):
    keys = self.norm(at + "norm_key", self.linear(at + "key_proj", rows).reshape(streams.shape))
    match = interleaved(self.norm(at + "norm_query", streams) * keys) * ops.scale_for(keys.shape[1])
    gate = sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), f32(1e-6))))
    gated = gate[:, None] * self.linear(at + "value_proj", rows)
    normed = self.norm(at + "norm_conv", gated)
    return streams + (gated + self.convolve(at + "conv1d", normed, self.config.ngram_size))

  def delta_net(self, at, x):
    config, at = self.config, at + "linear_attn."
    heads, width = config.linear_num_value_heads, config.linear_key_head_dim
    qkv, a, b, z = (self.linear(f"{at}in_proj_{name}", x) for name in ("qkv", "a", "b", "z"))
    size = 2 * config.linear_num_key_heads * width
    both, value = np.split(self.convolve(at + "conv1d", qkv), [size])
    both = both.reshape(2, -1, width).repeat(heads // config.linear_num_key_heads, 1)
    query, key = both * inverse_root(both, 1, 1e-6)
    a = a + self.weight(at + "dt_bias")
    log_decay = -exp(self.weight(at + "A_log")) * (np.maximum(a, 0) + log1p(exp(-np.abs(a))))
    memory = self.memories.get(at, np.zeros((width, heads, len(value) // heads), f32))
    token = query * ops.scale_for(width), key, value.reshape(heads, -1), log_decay, sigmoid(b)
    self.memories[at], y = ops.delta_rule(memory, *token)
    y = y * inverse_root(y, y.shape[1], config.rms_norm_eps) * self.weight(at + "norm")
    gate = sigmoid(z) if config.output_gate_type == "sigmoid" else silu(z)
    return self.linear(at + "out_proj", y.ravel() * gate)

  def attention(self, at, x):
    at, width = at + "self_attn.", self.config.head_dim
    query, gate = np.split(self.linear(at + "q_proj", x).reshape(-1, 2 * width), 2, 1)
    key, value = (self.linear(at + name, x).reshape(-1, width) for name in ("k_proj", "v_proj"))
    query = self.rotate(self.norm(at + "q_norm", query), self.position)
    key = self.rotate(self.norm(at + "k_norm", key), self.position)
    cached = self.past(at, self.rounded(np.stack([key, value], 1)))[self.slots(at + "indexer.", x)]
    keys, values = np.moveaxis(cached.repeat(len(query) // len(key), 1), 2, 0)
    y = ops.attention(interleaved(query, keys) * ops.scale_for(width), values)
    return self.linear(at + "o_proj", y * sigmoid(gate))

  def slots(self, at, x):
    config = self.config
    block = config.indexer_compress_ratio
    projected = self.linear(at + "index_qk_proj", x).reshape(-1, config.indexer_head_dim)
    queries = self.rotate(self.norm(at + "q_layernorm", projected[:-1]), self.position)
    raw = self.past(at, projected[-1])
    if len(raw) % block == 0:
      key = self.norm(at + "k_layernorm", in_runs(raw[-block:], 1, 32) / block)[0]
      self.past(at + "pooled", self.rounded(self.rotate(key, len(raw) - block)))
    pooled = np.reshape(f32(self.pasts[at + "pooled"]), (-1, raw.shape[1]))
    budget = config.indexer_budget // block
    blocks = ops.selected(queries, pooled, budget) if len(pooled) else np.arange(0)
    chosen = (block * blocks[:, None] + np.arange(block)).ravel()
    return [*chosen, *range(block * len(pooled), len(raw))]

  def experts(self, at, x):
    at += "mlp."
    logits = self.linear(at + "gate", x)
    chosen = np.argsort(-logits, kind="stable")[: self.config.num_experts_per_tok]
    powers = exp(logits - logits.max())
    shares = powers[chosen] / interleaved(powers)
    shares = shares / interleaved(shares) if self.config.norm_topk_prob else shares
    outputs = []
    for expert, share in zip(chosen, shares, strict=True):
      gate, up = np.split(self.linear(at + "experts.gate_up_proj", x, expert), 2)
      outputs.append(share * self.linear(at + "experts.down_proj", silu(gate) * up, expert))
    gate, up = (self.linear(f"{at}shared_expert.{name}_proj", x) for name in ("gate", "up"))
    shared = self.linear(at + "shared_expert.down_proj", silu(gate) * up)
    return (
      sum(outputs[1:], outputs[0]) + sigmoid(self.linear(at + "shared_expert_gate", x)) * shared
    )
