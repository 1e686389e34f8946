"""How fast is the published size on this card, with all weights on it or in 12 GB of it?"""

import dataclasses
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from flax import traverse_util
from tqdm import tqdm

import fnx
from experiments.support import offline_cards, published, published_gguf, report, runners
from experiments.support.downloads import DOWNLOADS
from fnx.model import commit, forward, initial_state
from fnx.ops import Quantised
from fnx.ple import HostGather, Table, ngram_hashes
from fnx.weights import PRESETS, Checkpoint, Weights, residence, synthetic
from fnx.weights.tree import TreePath, nbytes

_EXACT = flags.DEFINE_bool("exact", True, "Without it, time only decoding with exact=False.")
_CAPPED = flags.DEFINE_bool("capped", False, "Map the experts, and take what a 12 GB card gives.")
_SPARE_BYTES = 5 * 2**30
_CAP_BYTES = int(residence.GPU_SHARE * offline_cards.RTX_4070.memory_bytes)


def fitting_config() -> fnx.Config:
  """A smaller card gets fewer experts, of which a token reads as many. The table is cut down."""
  config = dataclasses.replace(published.PUBLISHED, ngram_vocab_size_base=20_000)
  room = residence.device_size() - _SPARE_BYTES
  while nbytes(published.shapes(config, "mlx")) > room:
    if config.num_experts // 2 < config.num_experts_per_tok:
      raise fnx.FnxError("this card is too small for the published model's dense weights")
    config = dataclasses.replace(config, num_experts=config.num_experts // 2)
  return config


def random_weights(config: fnx.Config) -> Weights:
  """In 4 bits, made on the device."""

  def drawn(seed: int, path: TreePath, like: Any) -> Any:
    key = jax.random.key(seed)
    mean, spread = synthetic.distribution(path, like.shape)
    if not isinstance(like, Quantised):
      return (mean + spread * jax.random.normal(key, like.shape)).astype(like.dtype)
    scale = spread / like.format.table.std()
    return like.with_leaves(
      codes=jax.random.bits(key, like.codes.shape, np.uint8),
      scales=jnp.full(like.scales.shape, scale, like.scales.dtype),
      biases=jnp.full(like.scales.shape, -like.format.table.mean() * scale, like.scales.dtype),
    )

  shapes = traverse_util.flatten_dict(published.shapes(config, "mlx"))
  params = {
    path: jax.block_until_ready(drawn(seed, path, like))
    for seed, (path, like) in enumerate(tqdm(shapes.items(), "drawing", leave=False))
  }
  generator = np.random.default_rng(0)
  shards = [[generator.standard_normal(x.table_shape, np.float32)] for x in ngram_hashes(config)]
  return Weights(config, traverse_util.unflatten_dict(params), Table(config, shards))


def capped_engine(given: Checkpoint | None, config: fnx.Config) -> fnx.Engine:
  """By default in GSQ-RCO Q2_0's types. Its experts are zeros, which take as long and no disk."""
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    download = DOWNLOADS["gsq-q2_0"]
    model = given or published_gguf.write(
      Path(folder), config, download, config.num_experts, only="^(?!.*_exps)"
    )
    return fnx.load(model, weights="mapped", device_bytes=_CAP_BYTES)


def time_engine(engine: fnx.Engine, prompt: np.ndarray, count: int) -> dict[str, float]:
  """It samples, since a random model's greedy reply soon repeats, and would flatter a cache."""

  def generate(depth: int) -> Any:
    return engine.generate(prompt, count + 1, depth, 1.0, stop_tokens=[])

  results: list[Any] = []
  generate(0)  # it compiles
  whole_s = statistics.median(runners.timed(lambda: results.append(generate(0))) for _ in range(3))
  prefill_s = statistics.median(result.prefill_s for result in results)
  generate(3)
  drafted = generate(3)
  if drafted.tokens != results[0].tokens:
    raise fnx.FnxError("drafted and serial decoding gave different tokens")
  whole = results[-1]
  of_the_prompt = engine.generate(prompt, 1, 0)
  uses = whole.expert_hits + whole.expert_misses
  uses -= of_the_prompt.expert_hits + of_the_prompt.expert_misses
  return {
    "prefill_tok_s": len(prompt) / prefill_s,
    "decode_tok_s": count / (whole_s - prefill_s),
    "round_of_4_ms": 1e3 * drafted.decode_s / drafted.rounds,
    **({"decode_hit_rate": (whole.expert_hits - of_the_prompt.expert_hits) / uses} if uses else {}),
  }


def time_inexact(engine: fnx.Engine, prompt: np.ndarray, count: int) -> dict[str, float]:
  """Its prefill would widen every expert, for which the card has no room."""
  model = engine.model.clone(exact=False)
  gather = HostGather(engine.weights.table)

  @functools.partial(jax.jit, donate_argnums=1)
  def step(params: Any, state: Any, token: jax.Array) -> Any:
    logits, trail = forward(model, params, state, token, gather)
    return commit(state, trail, 1), logits.argmax(-1)

  carried = [initial_state(model, 1, 1024), jnp.array(prompt[None, :1], np.int32)]

  def advance() -> None:
    carried[:] = jax.block_until_ready(step(engine.weights.params, *carried))

  return {"decode_tok_s": 1 / statistics.median(runners.timed(advance) for _ in range(count))}


def main() -> None:
  residence.claim_most_of_a_gpu()
  quick = report.QUICK.value
  length = 32 if quick else 2048 if _CAPPED.value else 512
  count = 4 if quick else 128
  given = report.checkpoint(draft_head=_EXACT.value) if report.MODEL.value else None
  rate = runners.bandwidth(1)
  if _CAPPED.value:
    engine = capped_engine(given, PRESETS["tiny"] if quick else published.PUBLISHED)
  elif given:
    engine = fnx.load(given)
  else:
    engine = fnx.Engine(random_weights(PRESETS["tiny"] if quick else fitting_config()))
  config = engine.config
  prompt = np.random.default_rng(0).integers(config.vocab_size, size=length)
  speeds = (time_engine if _EXACT.value else time_inexact)(engine, prompt, count)
  token_bytes = runners.bytes_per_step(config, engine.weights.params)
  row = {
    "backend": engine.model.backend if _EXACT.value else "exact=False",
    "layers": len(config.layer_types),
    "experts": config.num_experts,
    **speeds,
    "read_gb_s": rate / 1e9,
    "bandwidth_share": speeds["decode_tok_s"] * token_bytes / rate,
  }
  stats: Any = jax.local_devices()[0].memory_stats() or {}
  peak = stats.get("peak_bytes_in_use", 0)
  report.publish({"speed": [row | {"peak_gb": peak / 1e9}]})
  if _CAPPED.value and peak > _CAP_BYTES:
    raise fnx.FnxError(f"it took more than the {_CAP_BYTES / 1e9:.1f} GB of a small card")


if __name__ == "__main__":
  report.run(main)
