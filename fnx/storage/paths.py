"""Paths as users give them, and the small inputs that may come through a pipe."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError

import numpy as np

from fnx.errors import FnxError, one_line

UserPath = str | os.PathLike[str]


def user_path(given: UserPath) -> Path:
  """A shell leaves the ~ of `--flag=~/file` as it is."""
  if "\0" in os.fspath(given):
    raise FnxError(f"{given!r} is no path: it holds a NUL")
  return Path(os.path.expanduser(given))


def read_input(given: UserPath) -> bytes:
  try:
    return user_path(given).read_bytes()
  except OSError as error:
    raise FnxError(f"{given} cannot be read: {error.strerror}") from error


@contextlib.contextmanager
def seekable(given: UserPath) -> Iterator[Path]:
  """The file itself, or a temporary copy of what a pipe holds. What is opened inside stays open."""
  if (path := user_path(given)).is_file():
    yield path
    return
  with tempfile.NamedTemporaryFile(prefix="fnx-pipe-") as copy:
    copy.write(read_input(given))
    copy.flush()
    yield Path(copy.name)


def read_npy(given: UserPath) -> np.ndarray:
  """It is mapped, so nothing is allocated on the header's word."""
  with seekable(given) as path:
    try:
      return np.asarray(np.lib.format.open_memmap(path, "r"))
    # NumPy parses the header as Python source.
    except (OSError, ValueError, TypeError, ArithmeticError, SyntaxError, TokenError) as error:
      raise FnxError(f"{given} cannot be read as a .npy file: {one_line(error)}") from error
