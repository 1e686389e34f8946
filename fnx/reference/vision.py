"""The vision tower, on an image's patches as they lie in the image."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from tqdm import tqdm

from fnx.reference.maths import silu, softmax
from fnx.vision_config import VisionConfig

_erf = np.vectorize(math.erf, [np.float64])


def _tanh_gelu(x: np.ndarray) -> np.ndarray:
  return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2


def _erf_gelu(x: np.ndarray) -> np.ndarray:
  return x * (1 + _erf(x / math.sqrt(2))) / 2


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
  "gelu_pytorch_tanh": _tanh_gelu,
  "gelu_new": _tanh_gelu,
  "gelu": _erf_gelu,
  "silu": silu,
}


class ReferenceTower:
  """The vision tower in NumPy and float64.

  `tensors` maps the published names to arrays, as `StoredTower.tensors` does.
  """

  def __init__(self, config: VisionConfig, tensors: Mapping[str, np.ndarray]) -> None:
    self.config = config
    self._tensors = tensors

  def embed(self, pixels: np.ndarray) -> np.ndarray:
    """From normalised pixels [height, width, 3], each token's vector [rows, columns, D]."""
    config = self.config
    x = self._embedded_patches(np.asarray(pixels, np.float64))
    for i in tqdm(range(config.depth), "reference tower", unit="block", delay=5, leave=False):
      block = f"blocks.{i}"
      x = x + self._attention(f"{block}.attn", self._norm(f"{block}.norm1", x))
      hidden = self._linear(f"{block}.mlp.linear_fc1", self._norm(f"{block}.norm2", x))
      x = x + self._linear(f"{block}.mlp.linear_fc2", _ACTIVATIONS[config.hidden_act](hidden))
    x = self._norm("merger.norm", x)
    step = config.spatial_merge_size
    joined = np.concatenate([x[i::step, j::step] for i in range(step) for j in range(step)], -1)
    return self._linear("merger.linear_fc2", _erf_gelu(self._linear("merger.linear_fc1", joined)))

  def _tensor(self, name: str) -> np.ndarray:
    return np.asarray(self._tensors[f"model.visual.{name}"], np.float64)

  def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
    return x @ self._tensor(f"{name}.weight").T + self._tensor(f"{name}.bias")

  def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return standard * self._tensor(f"{name}.weight") + self._tensor(f"{name}.bias")

  def _embedded_patches(self, pixels: np.ndarray) -> np.ndarray:
    """[rows, columns, D]. Every frame is the same image, so the kernel's frames add up."""
    size = self.config.patch_size
    side = self.config.grid_side
    squares = pixels.reshape(len(pixels) // size, size, -1, size, 3)
    kernel = self._tensor("patch_embed.proj.weight").sum(axis=2)
    x = np.einsum("rycxk,dkyx->rcd", squares, kernel, optimize=True)
    table = self._tensor("pos_embed.weight")[: side**2].reshape(side, side, -1)
    down, across = (_stretch(side, count) for count in x.shape[:2])
    places = np.einsum("ri,cj,ijd->rcd", down, across, table, optimize=True)
    return x + self._tensor("patch_embed.proj.bias") + places

  def _attention(self, name: str, x: np.ndarray) -> np.ndarray:
    rows, columns, _ = x.shape
    heads = self.config.num_heads
    qkv = self._linear(f"{name}.qkv", x).reshape(rows, columns, 3, heads, -1)
    queries, keys = (self._turned(qkv[:, :, part]) for part in range(2))
    outputs = np.empty_like(queries)
    for head in range(heads):
      own_keys, own_values = (
        a[:, :, head].reshape(rows * columns, -1) for a in (keys, qkv[:, :, 2])
      )
      for row in range(rows):
        scores = queries[row, :, head] @ own_keys.T / math.sqrt(own_keys.shape[1])
        outputs[row, :, head] = np.array(list(map(softmax, scores))) @ own_values
    return self._linear(f"{name}.proj", outputs.reshape(x.shape))

  def _turned(self, x: np.ndarray) -> np.ndarray:
    """Of [rows, columns, heads, width]. Channel i turns with channel i + width / 2."""
    quarter = x.shape[-1] // 4
    frequencies = self.config.rope_theta ** -(np.arange(quarter) / quarter)
    row, column = np.indices(x.shape[:2])[..., None, None]
    angles = np.concatenate([row * frequencies, column * frequencies], axis=-1)
    turned = (x[..., : 2 * quarter] + 1j * x[..., 2 * quarter :]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _stretch(side: int, count: int) -> np.ndarray:
  """Linear interpolation [count, side], with the first and last points on the table's own."""
  return np.maximum(1 - np.abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side)), 0)
