"""The trunk and the draft head, computed one token at a time."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from tqdm import tqdm

from fnx.config import LINEAR, Config
from fnx.errors import FnxError, check_integer
from fnx.reference import blocks
from fnx.reference.maths import Module, Position
from fnx.reference.ngrams import PerLayerEmbedding

_SCORED_IDS = 1024  # at a time, since the published lm_head takes 5 GB in float64


class ReferenceDecoder:
  """The model in NumPy and float64, one token at a time.

  One sequence. `tensors` maps the published names to arrays, as `Weights.tensors()` does.

  `streams` holds the latest token's streams [S, D] after each layer. `margins` holds, for each
  token so far, the narrowest lead by which an expert or a block was chosen: where that is tiny,
  a lower precision may choose otherwise and part from the reference without being wrong.

  `images` maps the index of each image's first token to its vectors from a `ReferenceTower`.
  """

  def __init__(
    self,
    config: Config,
    tensors: Mapping[str, np.ndarray],
    images: Mapping[int, np.ndarray] | None = None,
  ) -> None:
    self.config = config
    self.streams: list[np.ndarray] = []
    self.margins: list[float] = []
    self._positions: list[Position] = []
    self._next_position = 0
    self._draft_rows = 0
    self._image_tokens = {
      start + i: (start, cell, vectors[cell])
      for start, vectors in (images or {}).items()
      for i, cell in enumerate(np.ndindex(vectors.shape[:2]))
    }
    self._root = Module(config, tensors)
    self._trunk = self._root["model.language_model"]
    self._layers = [
      _Layer(self._trunk[f"layers.{i}"], kind == LINEAR)
      for i, kind in enumerate(config.layer_types)
    ]
    self._ple = {
      number - 1: PerLayerEmbedding(self._trunk[f"layers.{number - 1}.ple"], ordinal)
      for ordinal, number in enumerate(config.ple_layer_ids)
    }
    self._head = _Layer(self._root["mtp.layers.0"], linear=False)

  def step(self, token: int) -> np.ndarray:
    """Feeds one token, and returns the logits [V] for the next."""
    return self.score([token])[0]

  def score(self, tokens: Iterable[int]) -> np.ndarray:
    """Feeds the tokens, and returns the logits [T, V] after each.

    They all pass one layer before the next, so that each weight is read and widened only once.
    """
    ids = list(tokens)
    if not ids:
      return np.array([])
    embedded = list(map(self._embed, ids))
    streams = [np.tile(self._placed(vector), (self.config.hc_count, 1)) for vector in embedded]
    self.streams = []
    narrowest = np.full(len(ids), math.inf)
    for i, layer in enumerate(tqdm(self._layers, "reference", unit="layer", delay=5, leave=False)):
      if i in self._ple:
        streams = list(map(self._ple[i].step, streams, map(int, ids)))
      streams, margins = layer.run(streams, self._positions[-len(ids) :])
      self.streams.append(streams[-1])
      narrowest = np.minimum(narrowest, margins)
    self.margins += narrowest.tolist()
    return self._logits(self._trunk, streams)

  def draft_step(self, streams: np.ndarray, token: int) -> tuple[np.ndarray, np.ndarray]:
    """Appends a row to the draft head. Returns its logits [V] and its own streams [S, D]."""
    if not self.config.mtp_num_hidden_layers:
      raise FnxError("this model has no draft head")
    head = self._root["mtp"]
    groups = streams.reshape(1 if self.config.mtp_hidden_norm == "joint" else len(streams), -1)
    hidden = head.linear(
      "fc_hidden", head.norm("pre_fc_norm_hidden", groups).reshape(streams.shape)
    )
    embedded = head.linear("fc_embedding", head.norm("pre_fc_norm_embedding", self._embed(token)))
    row = self._draft_rows  # the head knows nothing of images
    (streams,), _ = self._head.run([hidden + embedded], [(row, row, row)])
    self._draft_rows += 1
    return self._logits(head, [streams])[0], streams

  def first_near_tie(self, margin: float = 1e-5) -> int | None:
    """The first position whose routing or selection was decided by less than `margin`."""
    return next((i for i, lead in enumerate(self.margins) if lead < margin), None)

  def _embed(self, token: int) -> np.ndarray:
    check_integer("a token id", token, 0, self.config.vocab_size - 1)
    return self._trunk.tensor("embed_tokens.weight", token)

  def _placed(self, embedding: np.ndarray) -> np.ndarray:
    """Gives the next token its position, and returns the vector that the layers get for it."""
    index = len(self._positions)
    start, (row, column), vector = self._image_tokens.get(index, (index, (0, 0), embedding))
    time = self._positions[start][0] if start < index else self._next_position
    self._positions.append((time, time + row, time + column))
    self._next_position = max(self._next_position, time + row + 1, time + column + 1)
    return vector

  def _logits(self, owner: Module, streams: list[np.ndarray]) -> np.ndarray:
    mixed = [blocks.mix(owner["hyper_connection_mixer"], own) for own in streams]
    owner.widened.clear()
    is_tied = self.config.tie_word_embeddings
    matrix = self._trunk["embed_tokens"] if is_tied else self._root["lm_head"]
    logits = np.empty((len(mixed), self.config.vocab_size))
    for first in range(0, self.config.vocab_size, _SCORED_IDS):
      ids = slice(first, first + _SCORED_IDS)
      rows = matrix.tensor("weight", ids)
      logits[:, ids] = [rows @ x for x in mixed]
    return logits


class _Layer:
  def __init__(self, module: Module, linear: bool) -> None:
    self.module = module
    self.mixer: blocks.DeltaNet | blocks.Attention = (
      blocks.DeltaNet(module["linear_attn"]) if linear else blocks.Attention(module["self_attn"])
    )

  def run(
    self, streams: list[np.ndarray], positions: list[Position]
  ) -> tuple[list[np.ndarray], np.ndarray]:
    """Each token's new streams, and the narrower of its two margins."""
    around = self.module["attn_hyper_connection"]
    inputs = (blocks.mix(around, x) for x in streams)
    outputs, selection = zip(*map(self.mixer.step, inputs, positions), strict=True)
    streams = [blocks.inject(around, *pair) for pair in zip(streams, outputs, strict=True)]
    around = self.module["mlp_hyper_connection"]
    mixed = [blocks.mix(around, x) for x in streams]
    routed, routing = blocks.mixture_of_experts(self.module["mlp"], mixed)
    streams = [blocks.inject(around, *pair) for pair in zip(streams, routed, strict=True)]
    self.module.widened.clear()
    return streams, np.minimum(selection, routing)
