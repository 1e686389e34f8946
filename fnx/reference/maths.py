"""Stateless pieces, on the vectors of one token."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from fnx.config import Config

Position = tuple[int, int, int]  # in time, height and width


@dataclasses.dataclass(frozen=True)
class Module:
  """The tensors under one prefix of the published names, widened to float64 on use."""

  config: Config
  tensors: Mapping[str, np.ndarray]
  prefix: str = ""
  # Whole tensors, shared by a model's modules. Its owner clears them after each layer.
  widened: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

  def __getitem__(self, name: str) -> "Module":
    return Module(self.config, self.tensors, f"{self.prefix}{name}.", self.widened)

  def tensor(self, name: str, index: int | slice | None = None) -> np.ndarray:
    if index is not None:
      return np.asarray(self.tensors[self.prefix + name][index], np.float64)
    if self.prefix + name not in self.widened:
      self.widened[self.prefix + name] = self.tensor(name, slice(None))
    return self.widened[self.prefix + name]

  def linear(self, name: str, x: np.ndarray) -> np.ndarray:
    return x @ self.tensor(f"{name}.weight").T

  def norm(self, name: str, x: np.ndarray) -> np.ndarray:
    """Over the last axis. A weight longer than that has a part for each stream."""
    weight = self.tensor(f"{name}.weight").reshape(-1, x.shape[-1])
    return (rms_normalise(x, self.config.rms_norm_eps) * (1 + weight)).reshape(x.shape)

  def convolve(self, name: str, inputs: list[np.ndarray], dilation: int) -> np.ndarray:
    """The output for the last of `inputs`, which drops the ones that are no longer needed."""
    taps = self.tensor(f"{name}.weight")[:, 0, ::-1].T  # the newest input's first
    del inputs[: -len(taps) * dilation]
    return silu(np.sum([tap * x for tap, x in zip(taps, inputs[::-dilation], strict=False)], 0))


def rms_normalise(x: np.ndarray, eps: float) -> np.ndarray:
  return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps)


def sigmoid(x: np.ndarray) -> np.ndarray:
  return (1 + np.tanh(x / 2)) / 2


def silu(x: np.ndarray) -> np.ndarray:
  return x * sigmoid(x)


def softmax(x: np.ndarray) -> np.ndarray:
  weights = np.exp(x - x.max())
  return weights / weights.sum()


def best(scores: np.ndarray, count: int) -> tuple[list[int], float]:
  """The `count` best indices, ties to the lower, and their lead over the best one left out."""
  order = sorted(range(len(scores)), key=lambda i: (-scores[i], i))
  margin = scores[order[count - 1]] - scores[order[count]] if len(order) > count else math.inf
  return order[:count], float(margin)


def rope(config: Config, x: np.ndarray, position: Position) -> np.ndarray:
  """Turns channel i with channel i + half. Angles are float32, as in transformers."""
  width = config.rotary_dim
  settings = config.rope_parameters
  single = np.float32
  half = (width + 1) // 2
  out = x.copy()
  for i in range(half):
    period = single(settings.rope_theta ** float(single(2 * i) / single(width)))
    frequency = single(1) / period
    amplitude = 1.0
    if settings.rope_type == "yarn":
      kept, amplitude = _yarn(config, i)
      slowed = single(1) / (single(settings.factor) * period)
      frequency = slowed * (single(1) - kept) + frequency * kept
    axis = i % 3 if i < 3 * settings.mrope_section[i % 3] else 0
    angle = float(single(position[axis]) * frequency)
    turned = (x[..., i] + 1j * x[..., i + half]) * amplitude * np.exp(1j * angle)
    out[..., i] = turned.real
    out[..., i + half] = turned.imag
  return out


def _yarn(config: Config, pair: int) -> tuple[np.float32, float]:
  """The share of this pair's frequency that YaRN leaves alone, and its scale on cos and sin."""
  width = config.rotary_dim
  yarn = config.rope_parameters
  first, last = (
    width
    * math.log(yarn.original_max_position_embeddings / (turns * 2 * math.pi))
    / (2 * math.log(yarn.rope_theta))
    for turns in (yarn.beta_fast, yarn.beta_slow)
  )
  first = max(math.floor(first) if yarn.truncate else first, 0)
  last = min(math.ceil(last) if yarn.truncate else last, width - 1)
  ramp = (np.float32(pair) - np.float32(first)) / np.float32(last - first or 0.001)

  def scale(strength: float) -> float:
    return 0.1 * strength * math.log(yarn.factor) + 1

  amplitude = scale(1)
  if yarn.attention_factor is not None:
    amplitude = yarn.attention_factor
  elif yarn.mscale and yarn.mscale_all_dim:
    amplitude = scale(yarn.mscale) / scale(yarn.mscale_all_dim)
  return np.float32(1) - np.clip(ramp, np.float32(0), np.float32(1)), amplitude
