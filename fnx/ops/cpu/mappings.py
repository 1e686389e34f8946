"""Tells the kernels where experts lie in their files. See `kernels/host/mappings.cc`."""

import ctypes
import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from fnx.errors import FnxError
from fnx.ops.cpu import library
from fnx.storage.extents import Extent, Extents, spans
from fnx.storage.files import OpenFile


class Mapping:
  """A part is one extent of one expert. The parts of all the stacks are numbered in order."""

  def __init__(
    self, number: int, files: Sequence[OpenFile], stacks: Sequence[Sequence[Extents]]
  ) -> None:
    self.number = number
    self._files = files
    self._places = {file: place for place, file in enumerate(files)}
    self.first_parts = [0, *itertools.accumulate(sum(map(len, stack)) for stack in stacks)]
    extents = [extent for stack in stacks for expert in stack for extent in expert]
    opened = np.array([(f.descriptor, f.size, f.status.st_mtime_ns) for f in files], np.int64)
    parts = np.array([self._spans(extent) for extent in extents], np.int64)
    row_scales = np.array([x.row_scale() if x.row_scale else 1 for x in extents], np.float32)
    native = library.loaded()
    arrays = (ctypes.c_void_p(array.ctypes.data) for array in (opened, parts, row_scales))
    if (failed := native.fnx_map(self.number, len(files), len(parts), *arrays)) >= 0:
      raise FnxError(f"{files[failed].path} cannot be mapped into memory")
    weakref.finalize(self, native.fnx_unmap, self.number).atexit = False

  def reads(self) -> tuple[int, float]:
    """Bytes so far, and seconds spent waiting for them."""
    size, nanoseconds, _ = self._status()
    return size, nanoseconds / 1e9

  def unreadable_file(self) -> OpenFile | None:
    place = self._status()[2]
    return self._files[place] if place >= 0 else None

  def _status(self) -> list[int]:
    status = (ctypes.c_int64 * 3)()
    library.loaded().fnx_mapping_status(self.number, status)
    return list(status)

  def _spans(self, extent: Extent) -> list[tuple[int, int, int]]:
    found = [(self._places[file], start, size) for file, start, size in spans(extent)]
    return found + [(0, 0, 0)] * (3 - len(found))
