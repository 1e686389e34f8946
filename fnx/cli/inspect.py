"""Say what a checkpoint is, from its headers and its norms."""

import collections
import json
import math
from typing import Any

import jax
from absl import flags
from flax import traverse_util

from fnx.cli import inputs
from fnx.config import LINEAR
from fnx.errors import FnxError
from fnx.ops.weights import as_weight
from fnx.ple.formats import codecs
from fnx.weights import Checkpoint, sources
from fnx.weights.tree import nbytes


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_model_flags(values)
  flags.DEFINE_bool("json", False, "Print one JSON object.", values)


def run(values: flags.FlagValues) -> None:
  if sources.config_without_headers(values.model):
    raise FnxError(
      f"{values.model} is in the Orbax layout, which has no headers; download it first"
    )
  facts = _describe(inputs.open_checkpoint(values))
  if values.json:
    print(json.dumps(facts))
    return
  for name, value in facts.items():
    for i, line in enumerate(value if isinstance(value, list) else [value]):
      print(f"{'' if i else name:18}{_show(line)}")


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
  config = checkpoint.config
  found = checkpoint.found
  by_format: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
  parameters = traverse_util.flatten_dict(checkpoint.shapes()).values()
  for base in (base for parameter in parameters for base in as_weight(parameter).bases):
    by_format[base.format_name].update(tensors=1, weights=math.prod(base.shape), bytes=nbytes(base))
  try:
    trunk, draft = checkpoint.norms
    norms = {"trunk": trunk} | ({"draft_head": draft} if config.mtp_num_hidden_layers else {})
  except FnxError as error:
    norms = {"undecided": str(error)}
  return {
    "path": str(found.path),
    "layout": checkpoint.layout,
    "layers": len(config.layer_types),
    "deltanet_layers": config.layer_types.count(LINEAR),
    "hidden_size": config.hidden_size,
    "experts": config.num_experts,
    "vocabulary": config.vocab_size,
    "context_limit": config.context_limit,
    "draft_head": bool(config.mtp_num_hidden_layers),
    "norms": norms,
    "adapter_weights": sum(factor.size for factor in jax.tree.leaves(checkpoint.adapter)),
    "in_memory": [{"format": name, **counts} for name, counts in sorted(by_format.items())],
    "memory_bytes": nbytes(checkpoint.shapes()),
    "table_on_disk": [
      {"rows": len(layer), "bytes": len(layer) * layer.codec.record_bytes}
      | codecs.to_json(layer.codec)
      for layer in found.rows
    ],
    "vision_tensors": len(found.vision),
    "tokenizer": "tokenizer.json" in checkpoint.files,
  }


def _show(value: Any) -> str:
  if isinstance(value, dict):
    return "; ".join(f"{name} {_show(part)}" for name, part in value.items())
  if isinstance(value, bool):
    return "yes" if value else "no"
  return f"{value:,}" if isinstance(value, int) else str(value)
