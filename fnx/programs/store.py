"""Programs on disk. Whatever goes wrong here only costs a compile.

JAX's own cache is a setting of the whole process, has no checksums, and never mends an entry.
"""

import contextlib
import hashlib
import os
import pickle
import threading
from pathlib import Path
from typing import Any

import jax

from fnx.errors import FnxError
from fnx.storage.files import cache_folder
from fnx.storage.staging import write_file

LIMIT = 2**30  # bytes
_CHECKSUM = hashlib.sha256().digest_size

# XLA cannot write out a program that it has read from JAX's cache: it leaves out the machine code.
_has_met_jaxs_cache = threading.Event()


def _note(event: str, **_: Any) -> None:
  if event == "/jax/compilation_cache/cache_hits":
    _has_met_jaxs_cache.set()


jax.monitoring.register_event_listener(_note)


def is_in_use() -> bool:
  """A user who has given JAX a cache, or turned that off, has decided for fnx too."""
  settings = jax.config.values
  is_decided = settings["jax_compilation_cache_dir"] is not None or _has_met_jaxs_cache.is_set()
  return settings["jax_enable_compilation_cache"] and not is_decided


def read(name: str) -> Any:
  """None unless it is there, and whole."""
  if is_in_use():
    with contextlib.suppress(OSError):
      content = _path(name).read_bytes()
      if content[:_CHECKSUM] == _checksum(name, content[_CHECKSUM:]):
        with contextlib.suppress(OSError):  # the folder may be read-only
          os.utime(_path(name))
        return pickle.loads(content[_CHECKSUM:])
  return None


def write(name: str, value: Any) -> None:
  """Other processes see all of it or none."""
  if is_in_use():
    content = pickle.dumps(value)
    with contextlib.suppress(OSError, FnxError):
      _folder().mkdir(0o700, parents=True, exist_ok=True)
      write_file(_path(name), _checksum(name, content) + content)
      _drop_the_least_recently_used()


def _folder() -> Path:
  return Path(os.environ.get("FNX_PROGRAM_CACHE") or cache_folder() / "programs").expanduser()


def _path(name: str) -> Path:
  return _folder() / f"{name}.program"


def _checksum(name: str, content: bytes) -> bytes:
  return hashlib.sha256(name.encode() + content).digest()


def _drop_the_least_recently_used() -> None:
  files = []
  for path in _folder().glob("*.program"):
    with contextlib.suppress(FileNotFoundError):  # another process has just dropped it
      status = path.stat()
      files.append((status.st_mtime_ns, status.st_size, path))
  total = 0
  for _, size, path in sorted(files, reverse=True):
    total += size
    if total > LIMIT:
      path.unlink(missing_ok=True)
