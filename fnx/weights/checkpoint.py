"""A checkpoint that is open and checked, but not loaded yet."""

import dataclasses
import functools
import logging
from typing import Any, Literal

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from tqdm import tqdm

from fnx.config import Config
from fnx.errors import FnxError, check_choice
from fnx.model import Params
from fnx.ple import Table, TableOptions, hotness, layouts, row_files
from fnx.weights import assembly, sharding, sources
from fnx.weights import norms as folding
from fnx.weights.found import Found
from fnx.weights.matrices import Matrix, flat_shape, reader, take
from fnx.weights.sources import Source
from fnx.weights.tree import TreePath, Weights, param_shapes, published_name, table_prefixes


class Checkpoint:
  """Opens a folder, a GGUF file, a Hugging Face id, or with no argument the bundled model.

  `dtype` defaults to bfloat16, or to float32 for a checkpoint that stores it. `table_file` is a
  packed copy of the table, to read in its place. `draft_head` names a head that is kept apart,
  or is False to load none. `norms` and `draft_norms` say whether 1 is folded in, where the weights
  leave that in doubt.
  """

  def __init__(
    self,
    source: Source = None,
    *,
    dtype: str | None = None,
    mtp_hidden_norm: str | None = None,
    table_file: Source = None,
    draft_head: Source | Literal[False] = None,
    norms: str | None = None,
    draft_norms: str | None = None,
  ) -> None:
    for name, value, choices in (
      ("dtype", dtype, ("float32", "bfloat16")),
      ("norms", norms, folding.TRUNK_CHOICES),
      ("draft_norms", draft_norms, folding.DRAFT_CHOICES),
    ):
      check_choice(name, choices[0] if value is None else value, choices)
    self.found = found = _with_table_file(sources.find(source, draft_head), table_file)
    self.config, self.files, self.layout = found.config, found.files, found.layout
    if mtp_hidden_norm is not None:
      self.config = dataclasses.replace(self.config, mtp_hidden_norm=mtp_hidden_norm)
    self.dtype = np.dtype(dtype or ("float32" if found.stores_float32 else "bfloat16"))
    self._given_norms = norms or found.norms, draft_norms or found.draft_norms
    self._stored = assembly.assemble(self.config, found.tensors)
    self._tuned = _tuned_matrices(found)

  @functools.cached_property
  def norms(self) -> tuple[str, str]:
    """How the trunk's and the draft head's are stored. This reads them."""
    return folding.decide(self._stored, *self._given_norms, self.found.has_published_names)

  def matrices(self) -> dict[TreePath, Matrix]:
    matrices = folding.unfolded(self._stored, *self.norms)
    if self.layout.startswith("MTPLX") and self.norms[1] == "mixed":
      matrices = folding.rounded_as_by_mtplx(matrices)
    return matrices | self._tuned

  def shapes(self) -> Params:
    """The parameter tree that `load` gives, with shapes and dtypes in place of arrays."""
    stored, shapes = self._stored | self._tuned, param_shapes(self.config)
    leaves = {path: sharding.described(stored[path], shapes[path], self.dtype) for path in shapes}
    return traverse_util.unflatten_dict(leaves)

  def table(self, options: TableOptions | None = None) -> Table:
    return _table(self.found, self.config, options)

  def load(
    self, *, mesh: int | Mesh | None = None, table_options: TableOptions | None = None
  ) -> Weights:
    """Reads a few megabytes at a time, straight into the parameters' own buffers."""
    devices, shapes, params = sharding.make_mesh(mesh), param_shapes(self.config), {}
    for path, shape in shapes.items():
      sharding.shares(path, shape, devices.size if devices else 1)  # refuses before the long part
    matrices, table = self.matrices(), self.table(table_options)
    with tqdm(
      desc="loading", total=nbytes(self.shapes()), unit="B", unit_scale=True, delay=2, leave=False
    ) as bar:
      for path, shape in shapes.items():
        params[path] = jax.block_until_ready(
          sharding.place(path, matrices[path], shape, self.dtype, devices)
        )
        bar.update(nbytes(params[path]))
    tree = traverse_util.unflatten_dict(params)
    return Weights(self.config, tree, table, self.files, self.found.vision)


def read(
  source: Source = None,
  *,
  mesh: int | Mesh | None = None,
  table_options: TableOptions | None = None,
  **options: Any,
) -> Weights:
  """Opens and loads. `Checkpoint` explains the `options`."""
  return Checkpoint(source, **options).load(mesh=mesh, table_options=table_options)


def read_table(
  source: Source = None, *, table_file: Source = None, table_options: TableOptions | None = None
) -> Table:
  """A checkpoint's n-gram table, whatever its other tensors are."""
  found = _with_table_file(sources.find(source), table_file)
  return _table(found, found.config, table_options)


def nbytes(tree: Any) -> int:
  return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _with_table_file(found: Found, table_file: Source) -> Found:
  if table_file is None:
    return found
  packed = zip(row_files.open_rows(table_file, found.rows), found.rows, strict=True)
  return dataclasses.replace(found, rows=[new.patched(old.patch) for new, old in packed])


def _tuned_matrices(found: Found) -> dict[TreePath, Matrix]:
  tensors, matrices = dict(found.tuned), {}
  for path, shape in param_shapes(found.config).items():
    if (name := published_name(path)) in tensors:
      matrices[path] = Matrix(*flat_shape(shape), reader(take(tensors, name, shape), shape[-1]))
  if tensors:
    raise FnxError(f"the tuned tensor {min(tensors)} has no place in its base model")
  return matrices


def _table(found: Found, config: Config, options: TableOptions | None) -> Table:
  layouts.check_hash_buffers(config, found.hash_buffers, table_prefixes(config))
  options = options or TableOptions()
  own = (found.path if found.path.is_dir() else found.path.parent) / hotness.FILE
  if options.hotness is True and own.exists():
    try:
      hotness.read_hotness(own, sum(map(len, found.rows)), most=0)
      options = dataclasses.replace(options, hotness=own)
    except FnxError as error:  # it came with the checkpoint, and only speed depends on it
      logging.getLogger("fnx").warning("The row cache starts empty: %s", error)
  return Table(config, found.rows, options)
