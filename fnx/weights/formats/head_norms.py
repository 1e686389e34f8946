"""Which of a draft head's norms hold 1 + w.

No one threshold tells: the published head's raw means run from -0.76 to 3.79. So each norm is
compared with its own published mean, and with 0, which is where a head's training starts.
"""

import math

from fnx.errors import FnxError
from fnx.weights.formats.norms import DRAFT_CHOICES, Matrices, is_pre_fc, means, paths_of_norms
from fnx.weights.tree import TreePath, published_name

_EMBEDDING = ("mtp", "pre_fc_norm_embedding", "weight")
_HIDDEN = ("mtp", "pre_fc_norm_hidden", "weight")
_STREAMS = ("mtp", "layers_0", "attn_hyper_connection", "hc_norm", "weight")
_QUERY = ("mtp", "layers_0", "self_attn", "q_norm", "weight")
_KEY = ("mtp", "layers_0", "self_attn", "k_norm", "weight")
_MIXER = ("mtp", "hyper_connection_mixer", "hc_norm", "weight")
# Raw means in the published head. Those of its other four norms are not known.
_PUBLISHED = {_EMBEDDING: -0.764, _HIDDEN: -0.328, _STREAMS: 0.275, _QUERY: 2.68, _MIXER: 3.79}
_NEAR = 0.35  # how far fine-tuning may have moved a mean
_LEAST_SCALE = 0.1  # no norm is believed to scale by less than this on average

Means = dict[TreePath, float]
Verdicts = dict[TreePath, bool | None]  # whether each is folded, or None for doubt


def folded(matrices: Matrices, given: str | None, usual: str | None) -> frozenset[TreePath]:
  """`given` is taken on trust. The layout's `usual` form settles only what the means leave open."""
  paths = paths_of_norms(matrices)
  if given:
    return _folded_under(given, paths)
  stored = means(matrices, paths)
  if damaged := [path for path in paths if not math.isfinite(stored[path])]:
    raise FnxError(f"tensor {published_name(damaged[0])} is not finite")
  verdicts = _judge_layer(stored)
  is_layer_raw = all(verdict is False for verdict in verdicts.values())
  verdicts |= _judge_inputs(stored)
  doubtful = [path for path in paths if verdicts[path] is None]
  if doubtful and not (usual or is_layer_raw):
    raise FnxError(
      f"tensor {published_name(doubtful[0])} averages {stored[doubtful[0]]:.2f}, so it may or may"
      " not have 1 added; give --draft_norms=raw, folded or mixed"
    )
  by_custom = _folded_under(usual if usual and not is_layer_raw else "raw", doubtful)
  return frozenset(filter(verdicts.get, paths)) | by_custom


def describe(matrices: Matrices, folded_paths: frozenset[TreePath]) -> str:
  """One of `DRAFT_CHOICES`, or "irregular" if none of them says which norms are folded."""
  paths = paths_of_norms(matrices)
  return next((x for x in DRAFT_CHOICES if _folded_under(x, paths) == folded_paths), "irregular")


def _folded_under(choice: str, paths: list[TreePath]) -> frozenset[TreePath]:
  return frozenset(
    p for p in paths if choice == "folded" or (choice == "mixed" and not is_pre_fc(p))
  )


def _judge_inputs(stored: Means) -> Verdicts:
  """Converters treat the two `pre_fc` norms alike, so one answers for the other if need be."""
  hidden = _verdict(stored[_HIDDEN], _PUBLISHED[_HIDDEN])
  # A folded published embedding norm averages 0.24, as a raw one of another head well may.
  is_another_head = hidden is False and stored[_HIDDEN] > _PUBLISHED[_HIDDEN] / 2
  embedding = _verdict(stored[_EMBEDDING], 0 if is_another_head else _PUBLISHED[_EMBEDDING])
  return {
    _EMBEDDING: hidden if embedding is None else embedding,
    _HIDDEN: embedding if hidden is None else hidden,
  }


def _judge_layer(stored: Means) -> Verdicts:
  """The layer's and the mixer's. Those whose means say little follow the rest, if these agree."""
  paths = [path for path in stored if not is_pre_fc(path)]
  own = {path: _verdict(stored[path], _PUBLISHED.get(path, 0)) for path in paths}
  voters = [path for path in paths if path != _MIXER]
  is_published = own[_QUERY] is not None and stored[_QUERY] > _PUBLISHED[_QUERY] - _NEAR
  if is_published:
    voters = [_STREAMS, _QUERY]
  votes = {own[path] for path in voters} - {None}
  verdicts: Verdicts = dict.fromkeys(paths, next(iter(votes)) if len(votes) == 1 else None)
  if is_published and len(votes) > 1:  # its converter chose for each tensor, so none has a lead
    verdicts = own | {_KEY: _verdict(stored[_KEY], _PUBLISHED[_QUERY])}
  elif is_published and own[_MIXER] is not None:
    verdicts[_MIXER] = own[_MIXER]
  return verdicts | {path: False for path in paths if stored[path] < _LEAST_SCALE}


def _verdict(mean: float, published: float) -> bool | None:
  to_raw = min(abs(mean - published), abs(mean))
  to_folded = min(abs(mean - 1 - published), abs(mean - 1))
  near, far = sorted((to_raw, to_folded))
  return to_folded < to_raw if near <= min(_NEAR, far / 2) else None
