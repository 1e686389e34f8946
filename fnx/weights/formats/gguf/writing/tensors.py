"""From parameters to GGUF's tensors, as llama.cpp's converter lays them out. Nothing is read.

Each step is the inverse of one in `layout.py`, and keeps a quantised matrix's blocks whole.
"""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from fnx.config import Config
from fnx.ple.formats.codecs import Floats, GgufBlocks
from fnx.ple.formats.stored import Overlay, StoredRows
from fnx.storage.gguf_blocks import BlockQuantised
from fnx.storage.quantised import joined
from fnx.weights.formats.gguf import names as gguf_names
from fnx.weights.formats.gguf.layout import picked_columns
from fnx.weights.formats.matrices import FLOATS, Matrix, stacked
from fnx.weights.tree import TreePath, is_matrix, param_shapes, published_name

_ROUTERS = "gate", "shared_expert_gate"

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Stored:
  name: str
  shape: Shape
  matrix: Matrix
  may_be_narrow: bool  # llama.cpp needs all others in F32
  edits: Overlay | None = None


def of_parameters(
  config: Config, matrices: Mapping[TreePath, Matrix], of_head: bool
) -> list[Stored]:
  tensors = []
  for path, shape in param_shapes(config).items():
    name = published_name(path).removesuffix(".weight")
    if (path[0] == "mtp") != of_head or name == "mtp.fc_embedding":
      continue
    parts: list[tuple[str, Shape, Matrix]]
    if name == "mtp.fc_hidden":
      both = _side_by_side(matrices["mtp", "fc_embedding", "weight"], matrices[path])
      parts = [("mtp.eh_proj", (both.rows, both.columns), both)]
    else:
      parts = list(_converted(config, name, shape, matrices[path]))
    suffix = ".weight" * (path[-1] not in ("A_log", "dt_bias"))
    may_be_narrow = is_matrix(path, shape) and path[-2] not in _ROUTERS
    for part, own, matrix in parts:
      tensors.append(Stored(gguf_names.stored(config, part) + suffix, own, matrix, may_be_narrow))
  return tensors


def of_table(rows: StoredRows, dtype: np.dtype) -> Stored:
  codec = rows.codec

  def read(first: int, stop: int) -> np.ndarray | BlockQuantised:
    records = rows.records(first, stop)
    if isinstance(codec, GgufBlocks):
      return BlockQuantised(records, codec.blocks)
    if isinstance(codec, Floats) and codec.scale == 1 and codec.dtype in FLOATS:
      return records.view(codec.dtype)
    return codec.decode(records).astype(dtype)

  shape = len(rows), codec.width
  return Stored(gguf_names.TABLE, shape, Matrix(*shape, read), True, rows.overlay)


def _converted(
  config: Config, name: str, shape: Shape, matrix: Matrix
) -> Iterator[tuple[str, Shape, Matrix]]:
  module, _, part = name.rpartition(".")
  switch = module.removesuffix("experts") + "switch_mlp"
  if part == "gate_up_proj":
    count, rows, columns = shape
    for half, own in enumerate(("gate_proj", "up_proj")):
      cuts = (matrix.cut(i * rows + half * rows // 2, rows // 2) for i in range(count))
      whole = matrix.parts[half] if matrix.parts else stacked(list(cuts))
      yield f"{switch}.{own}", (count, rows // 2, columns), whole
  elif module.endswith(".experts"):
    yield f"{switch}.{part}", shape, matrix
  elif part == "index_qk_proj":
    keys = config.indexer_head_dim
    halves = matrix.parts or (matrix.cut(0, shape[0] - keys), matrix.cut(shape[0] - keys, keys))
    for own, cut in zip(("q_proj", "k_proj"), halves, strict=True):
      yield f"{module}.{own}", (cut.rows, cut.columns), cut
  else:
    shape = {"conv1d": shape[::2], "shared_expert_gate": shape[1:]}.get(part, shape)
    if module.endswith(".linear_attn") and part != "norm":
      matrix = _in_stored_head_order(config, part, matrix)
    if part == "A_log":
      matrix = matrix.map(lambda logs: -np.exp(np.asarray(logs, np.float64)))
    elif "norm" in part and part != "norm":
      matrix = matrix.floats().map(lambda offsets: offsets + 1)
    yield name, shape, matrix


def _in_stored_head_order(config: Config, part: str, matrix: Matrix) -> Matrix:
  places = gguf_names.head_order(config)
  order = np.argsort(places).tolist()
  size = gguf_names.head_size(config, part)
  if getattr(matrix.empty, "runs", None) == tuple(places):  # its blocks are in that order still
    return matrix.map(lambda x: BlockQuantised(x.blocks, x.gguf_type))
  if part in ("A_log", "dt_bias", "out_proj"):
    return picked_columns(matrix, order, size)
  start = matrix.rows - len(order) * size
  heads = [matrix.cut(start + head * size, size) for head in order]
  return stacked([matrix.cut(0, start), *heads] if start else heads)


def _side_by_side(*halves: Matrix) -> Matrix:
  if len({getattr(x.empty, "kind", None) or x.empty.dtype for x in halves}) > 1:
    halves = tuple(half.floats() for half in halves)

  def read(*span: int) -> np.ndarray | BlockQuantised:
    return joined([half.read(*span) for half in halves], axis=1)  # type: ignore[return-value]

  return Matrix(halves[0].rows, 2 * halves[0].columns, read)
