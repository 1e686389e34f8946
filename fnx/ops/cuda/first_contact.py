"""The first time that the kernels meet a kind of card, each is compared with its XLA form."""

import concurrent.futures
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnx.errors import FnxError, one_line
from fnx.kernels.formats.gguf_types import TYPES
from fnx.ops.backend import Backend
from fnx.ops.cuda.products import has_integer_product
from fnx.ops.sampling import Draws
from fnx.ops.weights import as_weight
from fnx.ops.xla.plain import Plain
from fnx.storage import gguf_blocks
from fnx.storage.files import cache_folder
from fnx.storage.forms import Format
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.quantised import Quantised
from fnx.storage.staging import write_file

_BFLOAT16 = np.dtype(jnp.bfloat16)
_COLUMNS = 1024  # enough for two splits


@dataclasses.dataclass(frozen=True)
class _Probe:
  """run(backend, shared, *rows) gives arrays with a row for each of those of `rows`.

  There are enough rows that a kernel shares out their work in another way than a lone row's.
  """

  name: str
  run: Callable[..., Any]
  shared: Any
  rows: tuple[Any, ...]
  tolerance: float = 1e-4  # of the largest value
  shared_for_xla: Any = None  # if that differs


def require_agreement(backend: Backend, device_kind: str) -> None:
  """Raises if a kernel is wrong on this kind of card. The outcome is kept on disk."""
  digest = hashlib.sha256(f"{backend.build} {device_kind}".encode()).hexdigest()
  path = cache_folder() / f"first-contact-{digest[:16]}.txt"
  if not path.exists():
    logging.getLogger("fnx").warning("Checking the CUDA kernels on the %s, once.", device_kind)
    # The caller may be tracing a program, which another thread is not.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
      fault = pool.submit(first_fault, backend).result()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, fault.encode())
  if fault := path.read_text():
    raise FnxError(f"on the {device_kind}, {fault}; delete {path} to check again")


def first_fault(backend: Backend) -> str:
  """Empty if every kernel gives XLA's values, and gives a lone row the same bits."""
  for probe in _probes():
    try:
      fault = _fault(probe, backend)
    except jax.errors.JaxRuntimeError as error:
      if "RESOURCE_EXHAUSTED" in str(error):  # which says nothing of the kernel
        raise FnxError(f"the CUDA kernels could not be checked: {one_line(error)}") from error
      fault = f"fails to run ({one_line(error)})"
    if fault:
      return f"the CUDA kernel for {probe.name} {fault}"
  return ""


def _fault(probe: _Probe, backend: Backend) -> str:
  def results(backend: Backend, shared: Any, *rows: np.ndarray) -> list[np.ndarray]:
    found = jax.jit(functools.partial(probe.run, backend))(shared, *rows)
    return [np.asarray(array) for array in jax.tree.leaves(found)]

  whole = results(backend, probe.shared, *probe.rows)
  alone = results(backend, probe.shared, *(x[-1:] for x in probe.rows))
  plain = results(Plain(), probe.shared_for_xla or probe.shared, *probe.rows)
  for found, one, expected in zip(whole, alone, plain, strict=True):
    error = np.abs(found.astype(float) - expected).max()
    if not error <= probe.tolerance * np.abs(expected).max():
      return "differs from XLA"
    if one.tobytes() != found[-1:].tobytes():
      return "gives a row other bits when it is alone"
  return ""


def _probes() -> Iterator[_Probe]:
  generator = np.random.default_rng(0)

  def normal(*shape: int) -> np.ndarray:
    return generator.standard_normal(shape, np.float32)

  every_format = _every_format(generator)
  for dtype, tolerance in ((np.dtype(np.float32), 1e-4), (_BFLOAT16, 2e-3)):
    weights = [weight.astype(dtype) for weight in every_format]
    in_floats = [weight for weight in weights if not has_integer_product(as_weight(weight))]
    inputs = (normal(70, _COLUMNS),)
    yield _Probe(
      f"{dtype} products", _products, in_floats, inputs, tolerance, _values(in_floats, dtype)
    )
    routed = normal(200, 96), generator.integers(3, size=(200, 2), dtype=np.int32)
    yield _Probe(f"{dtype} experts", _experts, normal(3, 20, 96).astype(dtype), routed)
  in_integers = [weight for weight in weights if has_integer_product(as_weight(weight))]
  whole = np.round(30 * normal(70, _COLUMNS)).clip(-127, 127)
  whole[:, ::16] = 127  # so that rounding them to 8 bits changes nothing
  yield _Probe(
    "integer products", _products, in_integers, (whole,), 1e-4, _values(in_integers, np.float32)
  )
  rows = Quantised.of(normal(5, 128), 4, 64)
  yield _Probe("embeddings", _embeddings, None, (rows,))
  streams = normal(3, 4, 600), normal(3, 4, 600)
  yield _Probe("norms and stream mixing", _streams, normal(4, 600), streams)
  yield _Probe("tokenwise functions", _tokenwise, None, streams)
  yield _Probe("the convolution", _convolution, normal(70, 4), (normal(2, 5, 70), normal(2, 6, 70)))
  tokens = *normal(2, 2, 11, 3, 40) / 7, normal(2, 11, 3, 50), -np.abs(normal(2, 11, 3))
  yield _Probe("the delta rule", _delta_rule, None, (normal(2, 3, 40, 50), *tokens))
  positions = np.arange(100, 2340, 16, dtype=np.int32)[:, None]
  # Small integers have exact scores, and many ties.
  index = np.round(2 * normal(140, 1, 4, 16)), positions
  yield _Probe("block selection", _selection, np.round(2 * normal(1, 600, 16)), index, 0)
  queries = normal(140, 1, 6, 16), positions // 8
  yield _Probe("attention and its cache", _attention, normal(2, 1, 300, 2, 16), queries)
  temperatures = np.array([0, 1, 1, 1], np.float32)
  settings = (
    temperatures,
    np.array([0, 0, 2000, 20], np.int32),
    np.array([1, 0.9, 1, 0.9], np.float32),
  )
  yield _Probe("sampling", _sampling, None, (3 * normal(4, 1, 3000), *settings))


def _every_format(generator: np.random.Generator) -> list[Any]:
  """Matrices whose values have about one size."""
  values = generator.standard_normal((19, _COLUMNS), np.float32)
  weights: list[Any] = [values, *(Quantised.of(values, bits, 64) for bits in (2, 3, 4, 5, 6, 8))]
  for format_, scale in ((Format(8, 128, "fp8"), 0.01), (Format(4, 16, "fp4"), 0.3)):
    codes = generator.integers(256, size=(19, _COLUMNS * format_.bits // 8), dtype=np.uint8) & 0xFE
    scales = np.full((19, _COLUMNS // format_.group), scale, np.float32)
    weights.append(Quantised(codes, scales, None, None, format_))
  for gguf_type in TYPES:
    columns, size = gguf_blocks.block_size(gguf_type)
    blocks = generator.integers(256, size=(400 * _COLUMNS // columns, size), dtype=np.uint8)
    with np.errstate(all="ignore"):  # a block that is not finite sorts last
      largest = np.abs(gguf_blocks.decode(gguf_type, blocks)).max(1)
    chosen = np.argsort(np.abs(largest - 3))[: 19 * _COLUMNS // columns]
    weights.append(BlockQuantised(blocks[chosen].reshape(19, -1), gguf_type))
  return weights


def _values(weights: list[Any], dtype: Any) -> list[np.ndarray]:
  """NumPy decodes them for XLA, which would take long to compile each format."""
  return [np.concatenate([np.asarray(weight, np.float32) for weight in weights]).astype(dtype)]


def _embeddings(backend: Backend, _: None, rows: Any) -> jax.Array:
  return backend.decode(as_weight(rows))


def _products(backend: Backend, weights: list[Any], x: jax.Array) -> jax.Array:
  return jnp.concatenate(backend.matmuls(x, list(map(as_weight, weights))), axis=1)


def _experts(backend: Backend, stack: Any, x: jax.Array, ids: jax.Array) -> jax.Array:
  return backend.expert_matmul(x, ids, as_weight(stack)).reshape(len(x), -1)


def _streams(backend: Backend, offsets: jax.Array, x: jax.Array, gates: jax.Array) -> Any:
  return backend.rms_norm(x, offsets, 1e-6), backend.gated_mean(gates, x)


def _tokenwise(backend: Backend, _: None, x: jax.Array, y: jax.Array) -> Any:
  def in_parts(x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.nn.softmax(x) * jnp.cos(y) + jax.nn.silu(x) * jax.nn.softplus(y)

  return backend.map_tokens(in_parts, x, y), backend.map_tokens(lambda x: jax.lax.top_k(x[0], 5), x)


def _convolution(backend: Backend, taps: jax.Array, x: jax.Array, window: jax.Array) -> Any:
  return backend.causal_conv(x, window, taps, 2)


def _delta_rule(backend: Backend, _: None, memory: jax.Array, *tokens: jax.Array) -> Any:
  keys = tokens[1]
  log_decays = tokens[3]
  outputs, deltas = backend.delta_rule(memory, *tokens, jnp.exp(log_decays))
  start = jnp.zeros(len(memory), np.int32)
  return outputs, backend.advance_memory(
    memory, keys, deltas, log_decays, start=start, stop=start + 9
  )


def _selection(
  backend: Backend, pooled: jax.Array, queries: jax.Array, positions: jax.Array
) -> Any:
  as_tokens = queries.swapaxes(0, 1), pooled, positions.T
  return backend.select_blocks(*as_tokens, 4, 20)[0]


def _attention(
  backend: Backend, cached: jax.Array, queries: jax.Array, positions: jax.Array
) -> Any:
  slots = jnp.arange(cached.shape[2])[None]
  keys, values = (backend.write_cache(jnp.zeros(x.shape, np.uint16), slots, x) for x in cached)
  blocks = jnp.tile(jnp.arange(50), (1, len(queries), 1))
  return backend.sparse_attention(queries.swapaxes(0, 1), keys, values, blocks, positions.T, 4)[0]


def _sampling(backend: Backend, _: None, logits: jax.Array, *given: jax.Array) -> Any:
  temperature, top_k, top_p = given
  seed = jnp.ones((len(logits), 2), np.uint32)
  counts = (logits[:, 0] > 6).astype(np.int32)
  places = top_k[:, None], -jnp.ones_like(top_k[:, None]), top_k[:, None, None]
  steering = counts, counts > 0, logits[:, 0] / 9, seed * np.float32(1.1), temperature, temperature
  draws = Draws(logits, *places, *steering, temperature, top_k, top_p, temperature / 1000, seed)
  return backend.draw(draws, False), backend.log_probabilities(logits[:, 0], top_k[:, None])
