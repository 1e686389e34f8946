"""The memory that a run will need on each device, from shapes alone."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import numpy as np

from fnx.config import LINEAR, Config
from fnx.errors import FnxError, check_choice, check_integer
from fnx.gain import depth_of_copies
from fnx.gain.shortlists import TwoPasses
from fnx.memory.size_classes import (
  CHUNK,
  STREAMED_CHUNK,
  capacity_for,
  image_width_for,
  power_of_two,
)
from fnx.model import STOCK, FlashNext, Parts
from fnx.ple import TableOptions, ngram_hashes
from fnx.programs.program import eval_shape
from fnx.speculative import STRATEGIES, Decoder, MtpDrafter
from fnx.validation.arguments import Natural, Positive, Within, checked
from fnx.vision_config import VisionConfig
from fnx.weights import Checkpoint, residence, sharding
from fnx.weights.tower import StoredTower, tower_shapes
from fnx.weights.tree import nbytes, param_shapes

# Python, JAX and what compiling leaves behind, as measured on the CPU with 4 layers.
_RUNTIME_BYTES = 500 * 2**20
_FLOAT = 4
_SAVED_STATES = {"trail": 0, "replay": 1, "slots": 5}  # slots falls back on replay
_ON_THE_HOST = "row_cache", "runtime", "output"
_Count = Annotated[int, Within(1, 2**20)]
_CountOrZero = Annotated[int, Within(0, 2**20)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
  """The memory that a run needs.

  Bytes on each device. With a card, the row cache, the runtime and the output are the host's.

  `mapped` experts are no part of the total. On the CPU they stay in their files, of which the OS
  caches what the rest of the memory holds. With a card, the host must hold them all.
  """

  weights: int
  state: int
  rollback: int
  scratch: int
  row_cache: int
  runtime: int
  device: int
  output: int = 0  # the logits that `score` returns
  mapped: int = 0
  tower: int = 0  # the vision tower's weights, and its scratch for the largest image
  expert_cache: int = 0  # a card's, of mapped experts
  host: int | None = None  # the size of its memory, if the device is a card

  @property
  def parts(self) -> dict[str, int]:
    elsewhere = ("expert_cache",) if self.host is None else _ON_THE_HOST
    left_out = "device", "host", "mapped", *elsewhere
    return {name: size for name, size in vars(self).items() if name not in left_out}

  @property
  def host_parts(self) -> dict[str, int]:
    names = () if self.host is None else ("mapped", *_ON_THE_HOST)
    return {name: getattr(self, name) for name in names}

  @property
  def total(self) -> int:
    return sum(self.parts.values())

  @property
  def host_total(self) -> int:
    return sum(self.host_parts.values())

  @property
  def fits(self) -> bool:
    return self.total <= self.device and self.host_total <= (self.host or 0)

  def check(self) -> None:
    if self.total > self.device:
      hint = "; JAX takes only $XLA_CLIENT_MEM_FRACTION of a GPU, by default 0.75"
      hint = hint if jax.default_backend() == "gpu" else ""
      raise FnxError(
        f"this run needs {_listed(self.parts)}, but the device has"
        f" {self.device / 2**30:.2f} GiB; --device_gib overrides that size{hint}"
      )
    if not self.fits:
      raise FnxError(
        f"beside the card, this run needs {_listed(self.host_parts)} of the host's memory, which"
        f" has {(self.host or 0) / 2**30:.2f} GiB; the CPU could read the experts from their files,"
        " with JAX_PLATFORMS=cpu"
      )


def _listed(parts: dict[str, int]) -> str:
  each = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in parts.items() if size)
  return f"{sum(parts.values()) / 2**30:.2f} GiB ({each})"


@checked
def plan(
  model: Checkpoint | Config,
  context: int,
  batch: _Count = 1,
  *,
  depth: _CountOrZero | None = None,
  chunk: _Count | None = None,
  rollback: str = "trail",
  mesh: _Count = 1,
  dtype: str | np.dtype = "bfloat16",
  device_bytes: Positive | None = None,
  table_options: TableOptions | None = None,
  weights: str = "auto",
  score: bool = False,
  parts: Parts | None = None,
  image_tokens: _CountOrZero = 0,
  backend: str = "auto",
  expert_cache_bytes: Natural | None = None,
  host_bytes: Positive | None = None,
) -> Plan:
  """The memory that a run would need, without allocating any.

  For `batch` sequences of `context` tokens each. A bare config stands for weights in `dtype`.

  With `weights` "auto", the experts are mapped if the run does not fit with them resident.
  `score` plans for `Engine.score`, which returns the logits of every position. `image_tokens` are
  those of the largest image. With `backend` "cuda" it plans for a card, whose cache of mapped
  experts takes all that is spare unless `expert_cache_bytes` are given.
  """
  config = model if isinstance(model, Config) else model.config
  check_integer("context", context, 1, config.context_limit)
  check_choice("rollback", rollback, tuple(STRATEGIES))
  check_choice("dtype", dtype, ("float32", "bfloat16"))

  if isinstance(model, Config):
    table = sum(2 * math.prod(hash_.table_shape) for hash_ in ngram_hashes(config))
    sizes: Callable[[str, int], tuple[int, int]] = functools.partial(_plain_sizes, config, dtype)
  else:
    table = sum(layer.nbytes for layer in model.found.rows)
    sizes = model.sizes
    dtype = model.dtype.name

  is_on_a_card = residence.is_on_a_card(backend)
  depth = depth_of_copies(batch) if depth is None else depth
  has_head = bool(depth and config.mtp_num_hidden_layers)
  coarse = TwoPasses.bytes_for(config, mesh) * has_head
  network = FlashNext(config, np.dtype(dtype), parts=parts or STOCK)
  decoder = Decoder(network, drafter=MtpDrafter(network) if has_head else None)
  one_row = nbytes(eval_shape(Decoder.start, decoder, 1, capacity_for(context)))
  recurrent = _recurrent_bytes(config)
  window = batch * (depth + 1)
  copies = _SAVED_STATES[rollback] if depth else 0
  device = device_bytes or residence.device_size()

  def scratch(chunk: int, for_a_token: int) -> int:
    tokens = max(min(power_of_two(context), chunk), window)
    return (
      tokens * for_a_token
      + batch * recurrent
      + (one_row if batch > 1 else 0)  # a request is prefilled beside the batch, and then joins it
      + max(6 * window, 2 * tokens * score) * config.vocab_size * _FLOAT
    )

  resident = Plan(
    weights=sizes("resident", mesh)[0] + coarse,
    state=batch * one_row,
    rollback=window * _trail_bytes(config) + copies * batch * recurrent,
    scratch=scratch(chunk or CHUNK, _trail_bytes(config) + _activation_bytes(config)),
    row_cache=min((table_options or TableOptions()).cache_bytes, table),
    runtime=_RUNTIME_BYTES,
    device=device,
    output=context * config.vocab_size * _FLOAT * score,
    tower=_tower_bytes(model, dtype, image_tokens) if image_tokens else 0,
    host=(host_bytes or residence.host_size(device)) if is_on_a_card else None,
  )
  if residence.choose(weights, resident.total <= device, mesh) == "resident":
    return resident
  held, left = sizes("mapped", mesh)
  mapped = dataclasses.replace(resident, weights=held + coarse, mapped=left)
  if not is_on_a_card:
    return mapped
  # On one card XLA holds no trail and under half the activations, as `make gpu-plan` checks.
  streaming = scratch(chunk or STREAMED_CHUNK, _activation_bytes(config) // 2)
  streaming += left // len(config.layer_types)  # for the misses that find no slot
  mapped = dataclasses.replace(mapped, scratch=streaming)
  spare = max(device - mapped.total, 0)
  wished = spare if expert_cache_bytes is None else expert_cache_bytes
  return dataclasses.replace(mapped, expert_cache=min(wished, left))


def _plain_sizes(config: Config, dtype: Any, weights: str, devices: int) -> tuple[int, int]:
  held = left = 0
  for path, shape in param_shapes(config).items():
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if weights == "mapped" and residence.is_mappable(path):
      left += size
    else:
      held += size // sharding.shares(path, shape, devices)
  return held, left


def _tower_bytes(model: Checkpoint | Config, dtype: Any, tokens: int) -> int:
  """A bare config stands for the published tower."""
  config = VisionConfig() if isinstance(model, Config) else StoredTower(model).config
  weights = sum(map(math.prod, tower_shapes(config).values())) * np.dtype(dtype).itemsize
  widest = 2 * max(config.intermediate_size, 3 * config.hidden_size)
  per_patch = widest + 4 * config.hidden_size + math.prod(config.patch_shape)
  return weights + _FLOAT * per_patch * image_width_for(tokens) * config.patches_per_token


def _recurrent_bytes(config: Config) -> int:
  matrix = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
  return _FLOAT * matrix * config.layer_types.count(LINEAR)


def _trail_bytes(config: Config) -> int:
  """Of one token: every DeltaNet layer's convolution input, key, delta and decay."""
  heads = config.linear_num_value_heads
  key = config.linear_key_head_dim
  value = config.linear_value_head_dim
  layer = 2 * config.linear_num_key_heads * key + heads * (2 * value + key + 1)
  return _FLOAT * (layer * config.layer_types.count(LINEAR) + config.hc_count * config.hidden_size)


def _activation_bytes(config: Config) -> int:
  """Of one token in the widest layer: what the experts read and write, and the streams."""
  per_expert = 3 * config.hidden_size + 3 * config.moe_intermediate_size
  streams = 6 * config.hc_count * config.hidden_size
  return _FLOAT * (config.num_experts_per_tok * per_expert + streams)
