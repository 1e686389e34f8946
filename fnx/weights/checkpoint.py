"""A checkpoint that is open and checked, but not loaded yet."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from fnx.config import Config, with_overrides, with_yarn
from fnx.errors import FnxError, check_choice, check_integer, check_number
from fnx.model import Params
from fnx.ops.weights import Floats
from fnx.ple import Table, TableOptions, hotness, ngram_hashes
from fnx.ple.formats import layouts, overlays, row_files
from fnx.system import forks
from fnx.validation.arguments import checked
from fnx.weights import hub, residence, sharding, sources
from fnx.weights.adapter import Adapter, merged_tower, open_adapter
from fnx.weights.formats import assembly, foreign, head_norms, heads, unapplied
from fnx.weights.formats import norms as folding
from fnx.weights.formats.contents import Contents
from fnx.weights.formats.gguf import tower as gguf_tower
from fnx.weights.formats.matrices import Matrix, flat_shape, take
from fnx.weights.sources import Source
from fnx.weights.tower import StoredTower
from fnx.weights.tree import TreePath, Weights, nbytes, param_shapes, published_name, table_prefixes


class Checkpoint:
  """Opens a folder, a GGUF file, a Hugging Face id, or with no argument the bundled model.

  `dtype` defaults to bfloat16, or to float32 for a checkpoint that stores it. `table_file` is a
  packed copy of the table, to read in its place. `draft_head` names a head that is kept apart,
  or is False to load none. `norms` and `draft_norms` say whether 1 is folded in, where the weights
  leave that in doubt. `yarn` stretches the context by that factor. `overrides` change the
  config, as far as the tensors still fit it. `adapter` names a LoRA adapter in PEFT's format.
  `overlay` names a file of rows to lay over the table's.
  `mmproj` names the GGUF file of a vision tower, in place of any that the checkpoint has.
  `ignore` names settings that fnx lacks, or "adapter", to run without them instead of refusing.

  Of a Hugging Face id, only the small files and the headers are fetched until it is loaded.
  """

  @checked
  def __init__(
    self,
    source: Source = None,
    *,
    dtype: str | np.dtype | None = None,
    mtp_hidden_norm: str | None = None,
    table_file: Source = None,
    draft_head: Source | Literal[False] = None,
    norms: str | None = None,
    draft_norms: str | None = None,
    yarn: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    adapter: Source = None,
    overlay: Source = None,
    mmproj: Source = None,
    ignore: str | Sequence[str] = (),
  ) -> None:
    for name, value, choices in (
      ("dtype", dtype, ("float32", "bfloat16")),
      ("norms", norms, folding.TRUNK_CHOICES),
      ("draft_norms", draft_norms, folding.DRAFT_CHOICES),
    ):
      check_choice(name, choices[0] if value is None else value, choices)
    if yarn is not None:
      check_number("yarn", yarn, 1)

    self.ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)

    def open_files() -> None:
      found = _with_table_file(sources.find(source, draft_head), table_file)
      named = [] if adapter is None else [unapplied.ADAPTER]
      unapplied.refuse(found.unapplied, [*self.ignored, *named])
      self.found = found = found if mmproj is None else gguf_tower.named(found, mmproj)
      self.files = found.files
      self.vision = found.vision
      self.layout = found.layout
      own_dtype = "float32" if found.stores_float32 else "bfloat16"
      self.dtype = np.dtype(own_dtype if dtype is None else dtype)
      config = found.config if yarn is None else with_yarn(found.config, yarn)
      config = with_overrides(config, overrides or {})
      if mtp_hidden_norm is not None:
        config = dataclasses.replace(config, mtp_hidden_norm=mtp_hidden_norm)
      self._given_norms = norms or found.norms
      # Set here so that one trace of the model gives the shapes of both trunk and head.
      config = dataclasses.replace(config, mtp_num_hidden_layers=int(bool(found.head)))
      quantised = foreign.quantisation_in(found.files)
      with foreign.naming_the_format(found.files):
        self._trunk = assembly.assemble(config, found.tensors, quantised)
      self._head = heads.check(found.head, config, draft_norms or found.draft_norms, quantised)
      self.config = self._head.config
      self._stored = self._trunk | self._head.matrices
      self._tuned = _tuned_matrices(found, self.config)

    sources.from_one_save(source, open_files)  # the head's files are opened after the trunk's
    if overlay is not None:
      rows = overlays.laid_over(self.found.rows, ngram_hashes(self.config), overlay)
      self.found = dataclasses.replace(self.found, rows=rows)
    self.adapter: Adapter | None = None
    if adapter is not None:
      self.adapter, changes = open_adapter(adapter, self.config)
      self._tuned |= changes.replaced
      if changes.of_the_tower and self.vision:
        self.vision = merged_tower(StoredTower(self).tensors, changes.of_the_tower)

  @functools.cached_property
  def norms(self) -> tuple[str, str]:
    """How the trunk's and the draft head's are stored. This reads the trunk's."""
    trunk = self._given_norms or folding.judge_trunk(self._trunk)
    return trunk, head_norms.describe(self._head.matrices, self._head.folded)

  def matrices(self) -> dict[TreePath, Matrix]:
    trunk, draft = self.norms
    hub.download([*self.found.opened, *self._head.opened])
    in_trunk = folding.paths_of_norms(self._trunk) if trunk == "folded" else []
    matrices = folding.unfolded(self._stored, [*in_trunk, *self._head.folded])
    if self.layout.startswith("MTPLX") and draft == "mixed":
      matrices = folding.rounded_as_by_mtplx(matrices)
    return matrices | self._tuned

  def shapes(self) -> Params:
    """The parameter tree that `load` gives, with shapes and dtypes in place of arrays."""
    pieces = residence.pieces(self._stored | self._tuned, param_shapes(self.config))
    base = residence.tree_of({x: sharding.described(x.matrix, x.shape, self.dtype) for x in pieces})
    return jax.eval_shape(Adapter.apply, self.adapter, base) if self.adapter else base

  @checked
  def table(self, options: TableOptions | None = None) -> Table:
    return _table(self.found, self.config, options)

  def sizes(self, weights: str, devices: int = 1) -> tuple[int, int]:
    """The parameters' bytes on each device, and those left in files, "resident" or "mapped"."""
    held = nbytes(self.adapter)
    left = 0
    for piece in residence.pieces(self._stored | self._tuned, param_shapes(self.config)):
      if weights == "mapped" and residence.is_mappable(piece.path):
        left += nbytes(sharding.described(piece.matrix, piece.shape, piece.matrix.empty.dtype))
      else:
        dtype = piece.held_dtype(self.dtype, weights)
        size = nbytes(sharding.described(piece.matrix, piece.shape, dtype))
        held += size // sharding.shares(piece.path, piece.shape, devices)
    return held, left

  @checked
  def load(
    self,
    *,
    mesh: int | Mesh | None = None,
    table_options: TableOptions | None = None,
    weights: str = "auto",
    expert_cache_bytes: int | None = None,
  ) -> Weights:
    """Reads a few megabytes at a time, straight into the parameters' own buffers.

    With `weights` "mapped", routed experts stay with the host. "auto" maps them if they would
    leave a run too little memory. A card caches `expert_cache_bytes` of them, by default half of
    what the other weights leave.
    """
    forks.check_jax_runs()
    devices = sharding.make_mesh(mesh)
    count = devices.size if devices else 1
    fits = residence.leaves_room(self.sizes("resident", count)[0])
    weights = residence.choose(weights, fits, count)
    pieces = residence.pieces(self.matrices(), param_shapes(self.config))
    table = self.table(table_options)
    loaded: dict[residence.Piece, Any] = dict.fromkeys(pieces)
    total = self.sizes(weights)[0]
    if expert_cache_bytes is None:
      expert_cache_bytes = max(residence.device_size() - total, 0) // 2
    check_integer("expert_cache_bytes", expert_cache_bytes, 0)
    if weights == "mapped":
      loaded.update(residence.map_experts(pieces, self.dtype, expert_cache_bytes))
    with tqdm(desc="loading", total=total, unit="B", unit_scale=True, delay=2, leave=False) as bar:
      for piece in (piece for piece in pieces if loaded[piece] is None):
        dtype = piece.held_dtype(self.dtype, weights)
        held = sharding.place(piece.path, piece.matrix, piece.shape, dtype, devices)
        loaded[piece] = held if dtype == self.dtype else Floats(held, self.dtype)
        bar.update(nbytes(jax.block_until_ready(held)))
    params = residence.tree_of(loaded)
    if self.adapter:
      params = sharding.replicated(self.adapter, devices).apply(params)
    others = self.files, self.vision, self.ignored, self.found.earlier
    return Weights(self.config, params, table, *others)


@checked
def read(
  source: Source = None,
  *,
  mesh: int | Mesh | None = None,
  table_options: TableOptions | None = None,
  weights: str = "auto",
  **options: Any,
) -> Weights:
  """Opens and loads. `Checkpoint` explains the `options`, and its `load` the rest."""
  checkpoint = Checkpoint(source, **options)
  return checkpoint.load(mesh=mesh, table_options=table_options, weights=weights)


@checked
def read_table(
  source: Source = None, *, table_file: Source = None, table_options: TableOptions | None = None
) -> Table:
  """A checkpoint's n-gram table, whatever its other tensors are."""
  found = _with_table_file(sources.find(source), table_file)
  return _table(found, found.config, table_options)


def _with_table_file(found: Contents, table_file: Source) -> Contents:
  if table_file is None:
    return found
  packed = zip(row_files.open_rows(table_file, found.rows), found.rows, strict=True)
  return dataclasses.replace(found, rows=[new.overlaid(old.overlay) for new, old in packed])


def _tuned_matrices(found: Contents, config: Config) -> dict[TreePath, Matrix]:
  left_out = () if config.mtp_num_hidden_layers else "mtp."
  tensors = {name: x for name, x in found.tuned.items() if not name.startswith(left_out)}
  matrices = {}
  for path, shape in param_shapes(config).items():
    if (name := published_name(path)) in tensors:
      matrices[path] = Matrix.of(take(tensors, name, shape), *flat_shape(shape))
  if tensors:
    raise FnxError(f"the tuned tensor {min(tensors)} has no place in its base model")
  return matrices


def _table(found: Contents, config: Config, options: TableOptions | None) -> Table:
  layouts.check_hash_buffers(config, found.hash_buffers, table_prefixes(config))
  hub.download(file for layer in found.rows for file in layer.files)
  options = options or TableOptions()
  own = (found.path if found.path.is_dir() else found.path.parent) / hotness.FILE
  if options.hotness is True and own.exists():
    try:
      hotness.read_hotness(own, sum(map(len, found.rows)), most=0)
      options = dataclasses.replace(options, hotness=own)
    except FnxError as error:  # it came with the checkpoint, and only speed depends on it
      logging.getLogger("fnx").warning("The row cache starts empty: %s", error)
  return Table(config, found.rows, options)
