"""Random checkpoints of any shape, for tests and benchmarks."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from fnx.config import Config
from fnx.errors import check_choice, check_integer
from fnx.ple import Table, ngram_hashes
from fnx.system import forks
from fnx.validation.arguments import checked
from fnx.weights.tree import TreePath, Weights, param_shapes


@checked
def random_weights(
  config: Config, *, seed: int = 0, dtype: str | np.dtype | type = "bfloat16"
) -> Weights:
  """No weight is left at zero, so every part of the model shows in the logits.

  Values are bfloat16 numbers in either dtype, so both dtypes hold the same model.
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
  return Weights(config, traverse_util.unflatten_dict(params), Table(config, shards))


def distribution(path: TreePath, shape: tuple[int, ...]) -> tuple[float, float]:
  """The mean and the spread."""
  if path[-1] == "dt_bias":
    return -2.0, 1.0  # slow decay, so that a fault in the recurrent state lasts
  if path[-2:] == ("norm", "weight"):
    return 1.0, 0.2
  return (0.0, 0.2) if len(shape) == 1 else (0.0, shape[-1] ** -0.5)
