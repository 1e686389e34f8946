"""Calls of every op on fixed inputs, whose hashes show that a back end has the arithmetic.

They serve a card. The CPU's instruction sets have quicker ones, in `kernels/cpu/probes.cc`.
Changing an input here changes `fnx/bundled/bits.json`.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnx.kernels.formats.gguf_types import TYPES
from fnx.ops.arithmetic import digest
from fnx.ops.backend import Backend
from fnx.ops.mapped import ExpertFiles, Mapped, StoredStack
from fnx.ops.sampling import Draws
from fnx.ops.weights import as_weight
from fnx.storage import gguf_blocks
from fnx.storage.forms import Format
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.quantised import Quantised

_DTYPES = np.dtype(np.float32), np.dtype(jnp.bfloat16)
_ROWS, _COLUMNS = 19, 768  # they pass the end of a tile, and of a run
_PACKED = (
  *(Format(bits, 64) for bits in (2, 3, 4, 5, 6, 8)),
  Format(4, 24),
  Format(8, 16, "centred"),
  Format(4, 32, "iq4"),
  Format(4, 16, "fp4"),
  Format(8, 128, "fp8"),
)


def hashes(backend: Backend) -> Iterator[tuple[str, str]]:
  """Each with its name. The number of rows chooses among kernels, so most ops get few and many."""
  for run, arrays in _calls():
    results = jax.jit(functools.partial(run, backend))(*arrays)
    for name, result in results.items():
      yield name, digest([digest(leaf).encode() for leaf in jax.tree.leaves(result)])


def _bytes(*shape: int) -> np.ndarray:
  """NumPy keeps this generator's raw stream the same in every version."""
  return np.random.PCG64(shape).random_raw(math.prod(shape)).astype(np.uint8).reshape(shape)


def _floats(*shape: int) -> np.ndarray:
  """From -1 to 1."""
  return _bytes(*shape, 4).view("<i4")[..., 0].astype(np.float32) / np.float32(2**31)


def _calls() -> Iterator[tuple[Any, tuple[Any, ...]]]:
  formats = dict(_every_format())
  for dtype in _DTYPES:
    weights = {f"{name} in {dtype}": weight.astype(dtype) for name, weight in formats.items()}
    yield _products, (weights, _floats(35, _COLUMNS))
  stack = _floats(3, 20, 96)
  in_blocks = BlockQuantised(_blocks("Q4_0", 3 * 20 * 96).reshape(3, 20, -1), "Q4_0")
  stacks = stack, in_blocks.astype(_DTYPES[1])
  yield _experts, (stacks, _floats(200, 96), _bytes(200, 2).astype(np.int32) % 3)
  yield _mapped_experts, (_mapped(stacks[1]), _floats(200, 96), _bytes(200, 2).astype(np.int32) % 3)
  yield _streams, (_floats(4, 600), *5 * _floats(2, 3, 4, 600))
  yield _one_after_another, (_floats(2, 384), _floats(768, 768) / 16, _floats(2, 768))
  yield _convolution, (_floats(70, 4), _floats(2, 5, 70), _floats(2, 6, 70))
  tokens = *_floats(2, 2, 11, 3, 70) / 8, _floats(2, 11, 3, 50), *np.abs(_floats(2, 2, 11, 3))
  yield _delta_rule, (_floats(2, 3, 70, 50), *tokens)
  positions = np.arange(100, 2340, 16, dtype=np.int32)[None]
  yield _selection, (_floats(1, 140, 4, 24), _floats(1, 600, 24), positions)
  yield _attention, (4 * _floats(1, 70, 6, 24), _floats(2, 1, 300, 2, 24), positions[:, ::2] // 8)
  yield _tower, (_floats(70, 531), _floats(67, 531), 2 * _floats(3, 2, 141, 19))
  yield _sampling, (_draws(),)


def _every_format() -> Iterator[tuple[str, Any]]:
  yield "floats", _floats(_ROWS, _COLUMNS)
  for format_ in _PACKED:
    codes = _bytes(_ROWS, _COLUMNS * format_.bits // 8)
    codes = codes & 0xFE if format_.levels == "fp8" else codes  # or some are NaN
    scales, biases = _floats(2, _ROWS, _COLUMNS // format_.group)
    row_scales = _floats(_ROWS, 1) if format_.levels == "fp4" else None
    offsets = biases if format_.levels == "unsigned" else None
    name = f"{format_.bits} bits, {format_.levels}, in groups of {format_.group}"
    yield name, Quantised(codes, scales, offsets, row_scales, format_)
  for name in TYPES:
    yield name, BlockQuantised(_blocks(name, _ROWS * _COLUMNS).reshape(_ROWS, -1), name)


def _blocks(gguf_type: str, values: int) -> np.ndarray:
  """Any bytes, but for those whose scale would drown the others' values or is not finite."""
  columns, size = gguf_blocks.block_size(gguf_type)
  blocks = _bytes(8 * values // columns, size)
  with np.errstate(all="ignore"):
    is_tame = (np.abs(gguf_blocks.decode(gguf_type, blocks)) < 1024).all(1)
  return np.resize(blocks[is_tame], (values // columns, size))


def _mapped(stack: Any) -> Mapped:
  """A card has room for two of its three experts."""
  rows = stack.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]))
  stored = StoredStack(stack.shape, lambda start, stop: rows[start:stop], ())
  return Mapped(ExpertFiles([stored], stack[:2].blocks.nbytes), 0, stack.dtype)


def _draws() -> Draws:
  """A row for greedy choice, one for each filter, and one for them all."""
  logits = 6 * _floats(4, 1, 3000)
  counts = (_bytes(4, 3000) > 250).astype(np.int32)
  places = np.array([[0], [3], [70], [2000]], np.int32)
  temperatures = np.array([0, 1, 0.7, 2], np.float32)
  return Draws(
    logits=logits,
    positions=places,
    forced=-np.ones_like(places),
    drafts=places[..., None],
    counts=counts,
    in_prompt=counts[::-1] > 0,
    bias=_floats(4, 3000),
    repetition=np.full((4, 2), 1.1, np.float32),
    frequency_penalty=temperatures,
    presence_penalty=temperatures,
    temperature=temperatures,
    top_k=np.array([0, 0, 2000, 20], np.int32),
    top_p=np.array([1, 0.9, 1, 0.9], np.float32),
    min_p=temperatures / 1024,
    seed=_bytes(4, 2).astype(np.uint32),
  )


def _products(backend: Backend, weights: dict[str, Any], x: Array) -> dict[str, Any]:
  matrices = list(map(as_weight, weights.values()))
  many, few = ([backend.matmul(rows, each) for each in matrices] for rows in (x, x[:3]))
  rows = [backend.decode(each) if each.is_quantised else () for each in matrices]
  return {f"product of {name}": all_ for name, *all_ in zip(weights, many, few, rows, strict=True)}


def _experts(backend: Backend, stacks: Any, x: Array, ids: Array) -> dict[str, Any]:
  found = [
    backend.expert_matmul(x[:rows], ids[:rows], as_weight(stack))
    for stack in stacks
    for rows in (2, len(x))
  ]
  return {"experts' product": found}


def _mapped_experts(backend: Backend, stack: Mapped, x: Array, ids: Array) -> dict[str, Any]:
  uses = [(x[i : i + 1], ids[i : i + 1, :1]) for i in range(6)] + [(x, ids)]
  return {"mapped experts' product": [backend.mapped_matmul(*use, stack, None) for use in uses]}


def _one_after_another(backend: Backend, offsets: Array, weight: Array, x: Array) -> dict[str, Any]:
  """Each op needs what all blocks of the one before it wrote."""

  def run(offsets: Array, weight: Array, x: Array) -> Array:
    for _ in range(3):
      normed = backend.rms_norm(x.reshape(-1, *offsets.shape), offsets, 1e-6)
      product = backend.matmul(normed.reshape(x.shape), as_weight(weight))
      x = backend.map_tokens(lax.add, x, product)
    return x

  return {"ops in one launch": backend.joined(run)(offsets, weight, x)}


def _streams(backend: Backend, offsets: Array, x: Array, gates: Array) -> dict[str, Any]:
  def functions(x: Array, y: Array) -> Any:
    of_any = [each(x) for each in (lax.exp, lax.tanh, lax.erf, lax.erfc, lax.sin, lax.cos)]
    size = lax.abs(x)
    return of_any, lax.log(size), lax.sqrt(size) / y, lax.pow(size, y), (x * y).sum(1), x.sum(0)

  def best(x: Array) -> Any:
    return lax.top_k(x[0], 5)

  return {
    "norm": backend.rms_norm(x, offsets, 1e-6),
    "gated mean": backend.gated_mean(gates, x),
    "functions of a token": [backend.map_tokens(functions, x, gates), backend.map_tokens(best, x)],
  }


def _convolution(backend: Backend, taps: Array, x: Array, window: Array) -> dict[str, Any]:
  return {"convolution": backend.causal_conv(x, window, taps, 2)}


def _delta_rule(backend: Backend, memory: Array, *tokens: Array) -> dict[str, Any]:
  queries, keys, values, rates, betas = tokens
  outputs, deltas = backend.delta_rule(memory, queries, keys, values, -rates, betas)
  start = jnp.ones(len(memory), np.int32)
  advanced = backend.advance_memory(memory, keys, deltas, -rates, start=start, stop=start + 9)
  return {"delta rule": [outputs, advanced]}


def _selection(backend: Backend, queries: Array, pooled: Array, positions: Array) -> dict[str, Any]:
  found = [backend.select_blocks(queries[:, i:], pooled, positions[:, i:], 4, 20) for i in (0, -1)]
  return {"block selection": found}


def _attention(backend: Backend, queries: Array, cached: Array, positions: Array) -> dict[str, Any]:
  slots = jnp.arange(cached.shape[2])[None]
  keys, values = (backend.write_cache(jnp.zeros(x.shape, np.uint16), slots, x) for x in cached)
  blocks = jnp.tile(jnp.arange(50), (*positions.shape, 1))
  found = [
    backend.sparse_attention(queries[:, i:], keys, values, blocks[:, i:], positions[:, i:], 4)
    for i in (0, -1)
  ]
  return {"sparse attention": found}


def _tower(backend: Backend, x: Array, weight: Array, patches: Array) -> dict[str, Any]:
  queries, keys, values = patches
  narrow = lax.bitcast_convert_type(weight, np.uint32) >> 16
  weights = weight, lax.bitcast_convert_type(narrow.astype(np.uint16), jnp.bfloat16)
  return {
    "tower's product": [
      backend.biased_product(x, as_weight(each), weight[:, 0]) for each in weights
    ],
    "tower's attention": backend.dense_attention(queries, keys, values, jnp.int32(139), False),
  }


def _sampling(backend: Backend, draws: Draws) -> dict[str, Any]:
  return {
    "draw": backend.draw(draws, True),
    "log-probabilities": backend.log_probabilities(draws.logits[:, 0], draws.positions),
  }
