"""Random checkpoints of any shape, for tests and benchmarks."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from fnx.config import LINEAR, SPARSE, Config, Rope
from fnx.errors import check_choice, check_integer
from fnx.images import processor
from fnx.ple import Table, ngram_hashes
from fnx.system import forks
from fnx.validation.arguments import checked
from fnx.vision_config import VisionConfig, VisionTokens
from fnx.weights.tower import tower_name, tower_shapes
from fnx.weights.tree import TreePath, Weights, param_shapes

# The published widths, with 4 of 48 layers, 64 of 512 experts and a twelfth of the vocabulary.
# A token does about a twelfth of the real model's work.
_SLICE = Config(
  vocab_size=20_736,
  hidden_size=2560,
  layer_types=(LINEAR, LINEAR, LINEAR, SPARSE),
  eos_token_id=20_735,
  max_position_embeddings=262_144,
  linear_num_value_heads=48,
  output_gate_type="sigmoid",
  num_attention_heads=24,
  rope_parameters=Rope(rope_theta=10_000_000, partial_rotary_factor=0.25),
  indexer_n_heads=4,
  indexer_head_dim=128,
  indexer_budget=2048,
  indexer_compress_ratio=4,
  num_experts=64,
  moe_intermediate_size=640,
  shared_expert_intermediate_size=640,
  ple_layer_ids=(2,),
  ple_embed_dim=2560,
  ngram_vocab_size_base=100_000,
  split_ngram_parts=8,
  mtp_num_hidden_layers=1,
)

# Every part, with a budget so small that selection starts at the 36th token.
_TINY = dataclasses.replace(
  _SLICE,
  vocab_size=512,
  hidden_size=128,
  eos_token_id=511,
  hc_lowrank=32,
  linear_num_key_heads=2,
  linear_num_value_heads=6,
  linear_key_head_dim=32,
  linear_value_head_dim=32,
  num_attention_heads=4,
  head_dim=64,
  indexer_head_dim=32,
  indexer_budget=32,
  num_experts=8,
  num_experts_per_tok=3,
  moe_intermediate_size=64,
  shared_expert_intermediate_size=64,
  ple_embed_dim=128,
  ngram_vocab_size_base=1000,
  split_ngram_parts=4,
)

PRESETS = {"tiny": _TINY, "slice": _SLICE}
TOWER_PRESETS = {
  "tiny": VisionConfig(
    depth=2,
    hidden_size=48,
    intermediate_size=80,
    num_heads=2,
    num_position_embeddings=36,
    out_hidden_size=_TINY.hidden_size,
  ),
  "slice": VisionConfig(),
}


@checked
def random_weights(
  config: Config,
  *,
  seed: int = 0,
  dtype: str | np.dtype | type = "bfloat16",
  vision: VisionConfig | None = None,
) -> Weights:
  """A random model of this config.

  No weight is left at zero, so every part of the model shows in the logits.

  Values are bfloat16 numbers in either dtype, so both dtypes hold the same model. `vision` adds
  a tower, and changes no other weight. Its marks are the four ids below the vocabulary's last.
  """
  check_integer("seed", seed, 0)
  if isinstance(dtype, str):
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
  forks.check_jax_runs()
  generator = np.random.default_rng(seed)

  def draw(shape: tuple[int, ...], mean: float, spread: float) -> np.ndarray:
    values = mean + spread * generator.standard_normal(shape, np.float32)
    values[values == 0] = spread  # float32 normals hit zero about once in ten million draws
    return values.astype(jnp.bfloat16).astype(jnp.dtype(dtype))

  shapes = sorted(param_shapes(config).items())
  params = {
    path: jax.device_put(draw(shape, *distribution(path, shape)))
    for path, shape in tqdm(shapes, "drawing", unit="tensor", delay=2, leave=False)
  }
  shards = [[draw(hash_.table_shape, 0, 1)] for hash_ in ngram_hashes(config)]
  weights = Weights(config, traverse_util.unflatten_dict(params), Table(config, shards))
  if vision is None:
    return weights
  tower = {
    tower_name(path): draw(shape, *_tower_distribution(path, shape))
    for path, shape in tqdm(sorted(tower_shapes(vision).items()), "drawing", delay=2, leave=False)
  }
  return dataclasses.replace(weights, vision=tower, files=_tower_files(config, vision))


def _tower_files(config: Config, vision: VisionConfig) -> dict[str, bytes]:
  check_integer("the vocab_size of a model with a tower", config.vocab_size, 5)
  marks = {name: config.vocab_size - 2 - i for i, name in enumerate(vars(VisionTokens()))}
  published = config.to_dict() | marks | {"vision_config": vision.to_dict()}
  settings = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": (2 * vision.token_side) ** 2, "longest_edge": 4096**2},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "patch_size": vision.patch_size,
    "temporal_patch_size": vision.temporal_patch_size,
    "merge_size": vision.spatial_merge_size,
  }
  files = {"config.json": published, processor.FILE: settings}
  return {name: json.dumps(content).encode() for name, content in files.items()}


def _tower_distribution(path: TreePath, shape: tuple[int, ...]) -> tuple[float, float]:
  if len(shape) > 1:
    return 0.0, math.prod(shape[1:]) ** -0.5
  return float(path[-1] == "weight"), 0.2


def distribution(path: TreePath, shape: tuple[int, ...]) -> tuple[float, float]:
  """The mean and the spread."""
  if path[-1] == "dt_bias":
    return -2.0, 1.0  # slow decay, so that a fault in the recurrent state lasts
  if path[-2:] == ("norm", "weight"):
    return 1.0, 0.2
  return (0.0, 0.2) if len(shape) == 1 else (0.0, shape[-1] ** -0.5)
