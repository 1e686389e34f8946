"""What a comparison needs to know of one model at each position of a corpus."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnx.config import LINEAR, Config
from fnx.diagnostics.stepping import Stepper
from fnx.engine import Engine
from fnx.errors import FnxError
from fnx.images.prompts import Prompt
from fnx.memory.size_classes import SCORE_CHUNK, capacity_for
from fnx.model import FlashNext
from fnx.validation.arguments import as_array

NO_TOKEN = -1
PLACE = np.dtype(
  [
    ("document", "<i8"),
    ("position", "<i8"),  # in the document
    ("offset", "<i4"),  # in the window, which is all that the model has seen
    ("token", "<i4"),
    ("next", "<i4"),  # NO_TOKEN at the document's end
  ]
)
_BLOCKS = ("ple", "linear_attn", "self_attn", "mlp")


class Layout(NamedTuple):
  """The shape of one model's observations."""

  blocks: tuple[str, ...]  # in the order of computation
  layers: int
  experts: int
  routed: int  # for each token
  vocabulary: int

  @property
  def dtype(self) -> np.dtype:
    return np.dtype(
      [
        ("place", PLACE),
        ("checksums", "<u4", (len(self.blocks),)),  # of each block's output
        ("experts", "<i4", (self.layers, self.routed)),
        ("logits", "<f4", (self.vocabulary,)),
      ]
    )


class Observed(NamedTuple):
  """Of up to `SCORE_CHUNK` positions in one window."""

  layout: Layout
  rows: np.ndarray


def places(
  engine: Engine, documents: Iterable[Prompt], context: int, limit: int | None
) -> Iterator[np.ndarray]:
  """Arrays of `PLACE`, a step's worth each. Documents are cut into windows of `context` tokens."""
  remaining = limit
  for number, document in enumerate(documents):
    tokens = _tokens_of(engine, document)[:remaining]
    for start in range(0, len(tokens), context):
      try:
        ids = engine.encode(tokens[start : start + context])
        last = engine.encode(tokens[start + len(ids) - 1 :][:2])  # and the one after it, if any
      except FnxError as error:
        raise FnxError(f"in document {number}, from token {start} on, {error}") from error
      window = np.zeros(len(ids), PLACE)
      window["document"] = number
      window["offset"] = np.arange(len(ids))
      window["position"] = start + np.arange(len(ids))
      window["token"] = ids
      window["next"] = [*ids[1:], *last[1:], NO_TOKEN][: len(ids)]
      yield from np.split(window, range(SCORE_CHUNK, len(ids), SCORE_CHUNK))
    if remaining is not None and not (remaining := remaining - len(tokens)):
      return


def _tokens_of(engine: Engine, document: Any) -> np.ndarray:
  if not isinstance(document, str):
    if (tokens := as_array("a document", document)).ndim != 1:
      raise FnxError(f"a document must be text or one sequence of ids, not {list(tokens.shape)}")
    return tokens
  if not engine.tokenizer:
    raise FnxError("this checkpoint has no tokenizer.json, so the corpus must be token ids")
  return np.array(engine.tokenizer.encode_literal(document), np.int32)


class Observer:
  def __init__(self, engine: Engine, context: int, label: str) -> None:
    self._stepper = Stepper(engine, _look, capacity_for(context), SCORE_CHUNK)
    self._config = engine.config
    self._label = label

  def __call__(self, at: np.ndarray) -> Observed:
    if at["offset"][0] == 0:
      self._stepper.restart()
    checksums, experts, logits = (x[: len(at)] for x in self._stepper.feed(at["token"]))
    if not (is_finite := np.isfinite(logits).all(1)).all():
      first = at[is_finite.argmin()]
      where = f"position {first['position']} of document {first['document']}"
      raise FnxError(f"the logits of {self._label} are not finite at {where}")
    config = self._config
    layers, routed = experts.shape[1:]
    layout = Layout(_block_names(config), layers, config.num_experts, routed, config.vocab_size)
    rows = np.zeros(len(at), layout.dtype)
    for name, values in zip(rows.dtype.names or (), (at, checksums, experts, logits), strict=True):
      rows[name] = values
    return Observed(layout, rows)


@functools.cache
def _block_names(config: Config) -> tuple[str, ...]:
  names = []
  for i, kind in enumerate(config.layer_types):
    ple = ["ple"] * (i + 1 in config.ple_layer_ids)
    blocks = [*ple, "linear_attn" if kind == LINEAR else "self_attn", "mlp"]
    names += [*(f"layers.{i}.{block}" for block in blocks), f"layers.{i}"]
  return tuple(names)


def _look(model: FlashNext, run: Callable[..., Any]) -> tuple[jax.Array, ...]:
  def is_block(module: Any, method: str) -> bool:
    return method == "__call__" and module.name in (*_BLOCKS, *layers)

  layers = [f"layers_{i}" for i in range(len(model.config.layer_types))]
  logits, notes = run(is_block)
  checksums = []
  for name in _block_names(model.config):
    (output,) = notes[*name.replace("layers.", "layers_").split("."), "__call__"]
    checksums.append(_checksum((output[0] if isinstance(output, tuple) else output)[0]))
  experts = [notes[layer, "mlp", "routing"][0][1][0] for layer in layers]
  return jnp.stack(checksums, 1), jnp.stack(experts, 1), logits[0]


def _checksum(rows: jax.Array) -> jax.Array:
  """Of each row's bits. Integer sums are exact in any order."""
  words = lax.bitcast_convert_type(rows.reshape(len(rows), -1), jnp.uint32)
  odd = 2 * jnp.arange(words.shape[1], dtype=jnp.uint32) + 1
  return ((words ^ words >> 15) * (odd * np.uint32(0x9E3779B1))).sum(1, jnp.uint32)
