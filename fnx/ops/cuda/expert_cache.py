"""The memory behind `kernels/cuda/expert_cache.h`: the host's copy of the experts, and the slots.

The kernels change the slots without JAX's knowledge. No result depends on what they hold.
"""

import concurrent.futures
import contextlib
import ctypes
import weakref
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from fnx.errors import FnxError
from fnx.ops.cuda.launches import packed
from fnx.ops.cuda.library import Library
from fnx.ops.mapped import ExpertFiles, Reads, StoredStack
from fnx.ops.weights import as_weight
from fnx.system.devices import default_device

_MOST_EXPERTS = 3000  # in a stack, for whose look-up a block has room
# One thread opens and closes, in order. It has its own current card, and is never tracing.
_keeper = concurrent.futures.ThreadPoolExecutor(1, "fnx-expert-cache")
_open: list["ExpertCache"] = []
_retired: list["ExpertCache"] = []


def plane_bytes(stack: StoredStack) -> list[int]:
  """Of one expert's data, scales, biases and row scales."""
  planes, _ = as_weight(stack.empty).for_kernels()
  return [0 if x is None else stack.shape[1] * x.shape[1] * x.itemsize for x in planes]


def open_for(files: ExpertFiles, library: Library, is_emulated: bool) -> None:
  def open_once(device: Any) -> None:
    if library not in files.caches:
      cache = ExpertCache(files.number, library, device, is_emulated)
      cache.fill(files)
      files.caches[library] = cache
      weakref.finalize(files, _close_later, cache).atexit = False

  if library not in files.caches:
    _keeper.submit(open_once, default_device()).result()


def _close_later(cache: "ExpertCache") -> None:
  with contextlib.suppress(RuntimeError):  # the process is ending, which frees it too
    _keeper.submit(cache.close)


class ExpertCache:
  """Of one model. Every stack gets the same number of slots."""

  def __init__(self, number: int, library: Library, device: Any, is_emulated: bool) -> None:
    self._number = number
    self._library = library
    self._device = device
    self._is_emulated = is_emulated
    self._pinned: list[ctypes.c_void_p] = []
    self._on_card: list[jax.Array] = []

  @property
  def reads(self) -> Reads:
    hits, misses, size = self._totals.tolist()
    return Reads(expert_bytes=size, expert_hits=hits, expert_misses=misses)

  def fill(self, files: ExpertFiles) -> None:
    if max(stack.shape[0] for stack in files.stacks) > _MOST_EXPERTS:
      raise FnxError(f"a card's cache holds layers of at most {_MOST_EXPERTS:,} experts")
    each = sum(sum(plane_bytes(stack)) for stack in files.stacks)
    total = sum(stack.shape[0] * sum(plane_bytes(stack)) for stack in files.stacks)
    slots = files.cache_bytes // each
    try:
      self._library.load_onto(self._device)
      self._totals = self._pin(3 * 8).view(np.int64)
      self._totals[:] = 0
      shown: dict[str, Any] = {"unit": "B", "unit_scale": True, "delay": 2, "leave": False}
      with tqdm(desc="pinning the experts", total=total, **shown) as bar:
        pools = b"".join(self._pool(stack, slots, bar) for stack in files.stacks)
      for opened in files.files:
        opened.check_unchanged()
      self._pools = self._place(np.frombuffer(pools, np.uint8))
      _open.append(self)
      self._list_the_open()
    except BaseException:
      self.close()
      raise

  def close(self) -> None:
    if self in _open:
      _open.remove(self)
      self._list_the_open()
    if self._is_emulated:  # which cannot wait for a program that still reads this memory
      _retired.append(self)
      return
    while self._pinned:
      self._library.call("fnx_unpin", "pinned memory could not be freed", self._pinned.pop())
    self._on_card.clear()

  def _pool(self, stack: StoredStack, slots: int, bar: tqdm) -> bytes:
    count, rows, _ = stack.shape
    slots = min(slots, count)
    sizes = plane_bytes(stack)
    on_host = [self._pin(count * size).reshape(count, size) if size else None for size in sizes]
    for expert in range(count):
      planes, _ = as_weight(stack.read(expert * rows, (expert + 1) * rows)).for_kernels()
      for held, plane in zip(on_host, planes, strict=True):
        if held is not None:
          held[expert] = np.ascontiguousarray(plane).view(np.uint8).ravel()
      bar.update(sum(sizes))
    return packed(
      self._library,
      "Pool",
      on_host=[None if held is None else held.ctypes.data for held in on_host],
      on_card=[self._zeros(slots * size) for size in sizes],
      slots=self._zeros(slots * self._library.layouts["Slot"].size),
      totals=self._totals.ctypes.data,
      clock=0,
      slot_count=slots,
      users=0,
    )[0]

  def _pin(self, size: int) -> np.ndarray:
    address = ctypes.c_void_p()
    failure = "the host could not pin the memory for the experts"
    self._library.call("fnx_pin", failure, ctypes.byref(address), ctypes.c_size_t(size))
    self._pinned.append(address)
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))

  def _zeros(self, size: int) -> int | None:
    return self._place(np.zeros(size, np.uint8)) if size else None

  def _place(self, data: np.ndarray) -> int:
    """JAX has claimed the card's memory, so this comes from JAX."""
    array = jax.device_put(data, self._device, may_alias=False).block_until_ready()
    self._on_card.append(array)
    return array.unsafe_buffer_pointer()

  def _list_the_open(self) -> None:
    own = (cache for cache in _open if cache._library == self._library)
    entries = [{"pools": cache._pools, "number": cache._number} for cache in own]
    if len(entries) > (most := len(self._library.layouts["Directory"].fields["entries"])):
      raise FnxError(f"at most {most} models with mapped experts can be open on a card")
    directory, _ = packed(self._library, "Directory", entries=entries)
    self._library.call("fnx_set_directory", "the card could not be told of the experts", directory)
