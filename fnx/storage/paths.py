"""Paths as users give them, and the small inputs that may come through a pipe."""

import contextlib
import io
import os
import reprlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from fnx.errors import FnxError, one_line
from fnx.storage import staging
from fnx.validation.arguments import as_array
from fnx.validation.json_files import TokenId, parse_json, typed

_LONGEST_NAME = 255

UserPath = str | os.PathLike[str]


def user_path(given: UserPath) -> Path:
  """A shell leaves the ~ of `--flag=~/file` as it is."""
  if "\0" in os.fspath(given):
    raise FnxError(f"{given!r} is no path: it holds a NUL")
  path = Path(os.path.expanduser(given))
  if any(len(part) > _LONGEST_NAME for part in path.parts):
    raise FnxError(f"{reprlib.repr(os.fspath(given))} is no path: a name in it is too long")
  return path


def read_input(given: UserPath) -> bytes:
  """The name - stands for standard input."""
  try:
    return sys.stdin.buffer.read() if given == "-" else user_path(given).read_bytes()
  except OSError as error:
    raise FnxError(f"{given} cannot be read: {error.strerror}") from error


def read_text(given: UserPath) -> str:
  """Without a byte order mark, and with any line ends as \\n."""
  try:
    return io.TextIOWrapper(io.BytesIO(read_input(given)), "utf-8-sig").read()
  except UnicodeDecodeError as error:
    raise FnxError(f"{given} is not UTF-8 text (byte {error.start})") from error


@contextlib.contextmanager
def seekable(given: UserPath) -> Iterator[Path]:
  """The file itself, or a temporary copy of what a pipe holds. What is opened inside stays open."""
  if (path := user_path(given)).is_file():
    yield path
    return
  with tempfile.NamedTemporaryFile(prefix="fnx-pipe-") as copy:
    with staging.writing_temporary_files():
      Path(copy.name).write_bytes(read_input(given))
    yield Path(copy.name)


def read_npy(given: UserPath) -> np.ndarray:
  """It is mapped, so nothing is allocated on the header's word."""
  with seekable(given) as path:
    return _mapped(path, given)


def read_tokens(given: UserPath) -> np.ndarray:
  """From a .npy file, or from JSON: a list of ids, or an object that has one as `tokens`."""
  with seekable(given) as path:
    with path.open("rb") as file:
      is_npy = file.read(6) == np.lib.format.MAGIC_PREFIX
    if is_npy or user_path(given).suffix == ".npy":
      return _mapped(path, given)
    parsed = parse_json(path.read_bytes(), given)
  ids = parsed.get("tokens") if isinstance(parsed, dict) else parsed
  if not isinstance(ids, list):
    raise FnxError(f"{given} must hold a list of token ids, or an object with one as tokens")
  kind: Any = list[TokenId] | list[list[TokenId]]
  return as_array(str(given), typed(kind, ids, given))


def _mapped(path: Path, given: UserPath) -> np.ndarray:
  try:
    return np.asarray(np.lib.format.open_memmap(path, "r"))
  # NumPy parses the header as Python source.
  except (OSError, ValueError, TypeError, ArithmeticError, SyntaxError, TokenError) as error:
    raise FnxError(f"{given} cannot be read as a .npy file: {one_line(error)}") from error
