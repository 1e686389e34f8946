"""Everything that determines a training run."""

import dataclasses
import sysconfig
from pathlib import Path

from fnx.config import LINEAR, SPARSE, Config, Rope
from fnx.errors import check_integer, check_number
from fnx.validation.arguments import checked_fields

_BYTES_AND_EOS = 257

SMALL = Config(
  vocab_size=1024,
  hidden_size=128,
  layer_types=(LINEAR, LINEAR, LINEAR, SPARSE),
  eos_token_id=0,
  max_position_embeddings=262_144,
  hc_lowrank=16,
  linear_num_key_heads=2,
  linear_num_value_heads=4,
  linear_key_head_dim=32,
  linear_value_head_dim=32,
  output_gate_type="sigmoid",
  num_attention_heads=4,
  num_key_value_heads=2,
  head_dim=32,
  rope_parameters=Rope(rope_theta=10_000_000, partial_rotary_factor=0.25),
  indexer_n_heads=2,
  indexer_head_dim=32,
  indexer_budget=64,
  indexer_compress_ratio=4,
  num_experts=8,
  num_experts_per_tok=2,
  moe_intermediate_size=64,
  shared_expert_intermediate_size=128,
  ple_layer_ids=(2,),
  ple_embed_dim=128,
  ngram_vocab_size_base=16_000,
  split_ngram_parts=4,
  mtp_num_hidden_layers=1,
)


@checked_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
  """The settings of a run of `train` or `tune`. The defaults made the bundled model."""

  config: Config = SMALL
  steps: int = 3600
  batch: int = 4  # windows per step
  window: int = 256  # tokens
  learning_rate: float = 3e-3
  seed: int = 0
  include: tuple[str, ...] = ("*",)  # globs for file names
  exclude: tuple[str, ...] = ()  # globs for the names of files and folders

  def __post_init__(self) -> None:
    check_integer("steps", self.steps, 1)
    check_integer("batch", self.batch, 1)
    check_integer("window", self.window, self.shortest_window, self.config.context_limit)
    check_number("learning_rate", self.learning_rate, 1e-9, 1)
    check_integer("seed", self.seed, 0, 2**31 - 1)
    check_integer("vocab_size", self.config.vocab_size, _BYTES_AND_EOS)

  @property
  def shortest_window(self) -> int:
    """Long enough for every draft step and for one block of keys."""
    return max(4, self.config.indexer_compress_ratio)


def standard_library() -> tuple[Path, Recipe]:
  """The bundled model's text and recipe. Tests and generated tables are left out."""
  skipped = ("site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data")
  return Path(sysconfig.get_path("stdlib")), Recipe(include=("*.py",), exclude=skipped)
