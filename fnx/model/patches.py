"""One image as the vision tower takes it."""

from typing import Any, Self

import numpy as np
from flax import struct

from fnx.errors import FnxError
from fnx.vision_config import VisionConfig


class Patches(struct.PyTreeNode):
  """An image's patches, as the vision tower takes them.

  They run token by token, and within a token row by row. Padding changes no bit.
  """

  values: Any  # [N, channels * frames * height * width]
  cells: Any  # [N, 2], each one's row and column
  corners: Any  # [N, 4], the learned position vectors around it
  shares: Any  # [N, 4], of those vectors
  count: Any  # [], of those that are not padding

  @classmethod
  def of(cls, config: VisionConfig, pixels: np.ndarray, padding: int = 0) -> Self:
    """From normalised pixels [height, width, channels]. `padding` is counted in tokens."""
    if pixels.shape[2:] != (3,) or any(side % config.token_side for side in pixels.shape[:2]):
      raise FnxError(
        f"the tower takes RGB pixels whose sides are multiples of {config.token_side},"
        f" not shape {list(pixels.shape)}"
      )
    pixels = np.asarray(pixels, np.float32)
    size = config.patch_size
    merge = config.spatial_merge_size
    grid = np.array(pixels.shape[:2]) // size
    cells = np.indices(grid, np.int32).reshape(2, -1, merge, grid[1] // merge, merge)
    cells = cells.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
    squares = pixels.reshape(grid[0], size, grid[1], size, -1)[cells[:, 0], :, cells[:, 1]]
    frames = squares.transpose(0, 3, 1, 2)[:, :, None]  # a still image is every frame
    values = np.broadcast_to(frames, (len(cells), *config.patch_shape)).reshape(len(cells), -1)
    corners, shares = _bilinear(cells, grid, config.grid_side)
    count = np.int32(len(cells))
    spare = [(0, padding * config.patches_per_token), (0, 0)]
    values, cells, corners, shares = (np.pad(x, spare) for x in (values, cells, corners, shares))
    return cls(values, cells, corners, shares, count)


def _bilinear(cells: np.ndarray, grid: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
  """The image's corners fall on the table's. In float32, as in transformers."""
  places = (cells * (side - 1)).astype(np.float32) / np.maximum(grid - 1, 1).astype(np.float32)
  below = np.floor(places)
  taps = np.minimum(below[..., None] + [0, 1], side - 1).astype(np.int32)  # [N, axis, tap]
  weights = np.stack([1 - (places - below), places - below], axis=-1)
  corners = taps[:, 0, :, None] * side + taps[:, 1, None, :]
  shares = weights[:, 0, :, None] * weights[:, 1, None, :]
  return corners.reshape(-1, 4), shares.reshape(-1, 4)
