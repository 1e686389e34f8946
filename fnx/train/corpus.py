"""A folder of text as a tokenizer and batches of token windows.

Text and tokens lie in temporary files, so memory does not grow with the corpus.
"""

import dataclasses
import fnmatch
import hashlib
import itertools
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm import tqdm

from fnx.errors import FnxError
from fnx.storage import staging
from fnx.storage.paths import user_path
from fnx.train.recipe import Recipe
from fnx.validation.arguments import as_array, checked

END_OF_TEXT = "<|endoftext|>"
HELD_OUT_SHARE = 0.03
_CHARACTERS_AT_ONCE = 2**18
_LONGEST_UNCUT = 2**21  # characters with no word's end, after which a token may be cut in two
_PIECES_AT_ONCE = 2
# No token spans a word's end, so the pieces have the tokens of the whole.
_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[\s\u3001\u3002\uff0c])", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class _Piece:
  offset: int
  nbytes: int
  characters: int
  ends_document: bool


class _Spool:
  """A pipe can be read only once, and a file may change while the run reads it."""

  def __init__(self) -> None:
    self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this does)
    weakref.finalize(self, self._file.raw.close)  # with no flush, which a full disk would fail

  def add(self, text: str, ends_document: bool) -> _Piece:
    offset = self._file.seek(0, os.SEEK_END)
    with staging.writing_temporary_files():
      size = self._file.write(text.encode())
      self._file.flush()
    return _Piece(offset, size, len(text), ends_document)

  def read(self, piece: _Piece) -> str:
    self._file.seek(piece.offset)
    return self._file.read(piece.nbytes).decode()


@dataclasses.dataclass(frozen=True)
class Text:
  """Documents, each in one or more pieces."""

  spool: _Spool
  pieces: list[_Piece]

  def __iter__(self) -> Iterator[str]:
    return map(self.spool.read, self.pieces)

  def documents(self) -> list[str]:
    ends = [0, *(i + 1 for i, piece in enumerate(self.pieces) if piece.ends_document)]
    return ["".join(Text(self.spool, self.pieces[a:b])) for a, b in itertools.pairwise(ends)]

  def digest(self) -> str:
    """Of the documents with a zero byte between each two."""
    digest = hashlib.sha256()
    for piece, text in zip(self.pieces, self, strict=True):
      digest.update(text.encode() + b"\0" * (piece.ends_document and piece is not self.pieces[-1]))
    return digest.hexdigest()


def list_files(folder: Path, recipe: Recipe, skip: Path | None = None) -> list[Path]:
  """Shuffled by a hash of their paths. Hidden names and `skip` are left out.

  A file or a pipe stands for itself.
  """
  if not folder.exists():
    raise FnxError(f"{folder} does not exist")
  if not folder.is_dir():
    return [folder]

  def shuffled(path: Path) -> bytes:
    return hashlib.sha256(os.fsencode(path.relative_to(folder).as_posix())).digest()

  return sorted(_walk(folder, recipe, skip and skip.resolve()), key=shuffled)


def read_pieces(path: Path) -> Iterator[str]:
  """Tokenizing takes many times a text's size in memory, so a long one is cut, after words."""
  try:
    with path.open(encoding="utf-8-sig") as file:
      held = file.read(_CHARACTERS_AT_ONCE)
      while following := file.read(_CHARACTERS_AT_ONCE):
        words = _TO_LAST_WORD_END.match(held)
        if words or len(held) > _LONGEST_UNCUT:
          cut = words.end() if words else len(held)
          yield held[:cut]
          held = held[cut:]
        held += following
  except UnicodeDecodeError as error:
    raise FnxError(f"{path} is not UTF-8 text; convert it, or name it in --exclude") from error
  if held:
    yield held


def read_text(folder: Path, recipe: Recipe, skip: Path | None = None) -> Text:
  spool = _Spool()
  pieces: list[_Piece] = []
  for path in tqdm(list_files(folder, recipe, skip), "reading", unit="file", delay=2, leave=False):
    if own := [spool.add(text, False) for text in read_pieces(path)]:
      pieces += [*own[:-1], dataclasses.replace(own[-1], ends_document=True)]
  if not pieces:
    raise FnxError(f"{folder} holds no text in files that match {', '.join(recipe.include)}")
  return Text(spool, pieces)


def _walk(folder: Path, recipe: Recipe, skip: Path | None) -> Iterator[Path]:
  def matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)

  for path in folder.iterdir():
    if matches(path.name, (".*", *recipe.exclude)) or path.resolve() == skip:
      continue
    if path.is_dir() and not path.is_symlink():
      yield from _walk(path, recipe, skip)
    elif path.is_file() and matches(path.name, recipe.include):
      yield path


def hold_out(text: Text) -> tuple[Text, Text]:
  """Splits off the last few percent of the text. At most one document is cut in two."""
  spool = text.spool
  ends = np.cumsum([piece.characters for piece in text.pieces])
  border = int(ends[-1] * (1 - HELD_OUT_SHARE))
  index = int(np.searchsorted(ends, border, side="right"))
  piece = text.pieces[index]
  whole = spool.read(piece)
  cut = len(whole) - int(ends[index] - border)
  training = [*text.pieces[:index], spool.add(whole[:cut], True)]
  held_out = [spool.add(whole[cut:], piece.ends_document), *text.pieces[index + 1 :]]
  return Text(spool, training), Text(spool, held_out)


def hold_out_ids(given: Any, vocab_size: int) -> list[np.ndarray]:
  """The same for token ids."""
  ids = as_array("data", given)
  if ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= vocab_size)).any():
    raise FnxError(f"token ids must be integers from 0 to {vocab_size - 1}")
  return np.split(ids.ravel().astype(np.int32), [int(ids.size * (1 - HELD_OUT_SHARE))])


@checked
def held_out_documents(data: str | os.PathLike[str], recipe: Recipe) -> list[str]:
  """The text under `data` that a run with this recipe never trains on."""
  return hold_out(read_text(user_path(data), recipe))[1].documents()


def train_tokenizer(text: Iterable[str], vocab_size: int) -> Tokenizer:
  """Byte-level BPE, so any text can be encoded. The end-of-text token gets id 0."""
  tokenizer = Tokenizer(models.BPE())
  tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
  tokenizer.decoder = decoders.ByteLevel()
  trainer = trainers.BpeTrainer(
    vocab_size=vocab_size,
    special_tokens=[END_OF_TEXT],
    initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
  )
  tokenizer.train_from_iterator(iter(text), trainer)
  return tokenizer


def encode(tokenizer: Tokenizer, text: Text, end: int | None = None) -> np.ndarray:
  """The tokens of each document and then `end`, mapped from a file."""
  tokenizer.encode_special_tokens = True  # a document that spells the token out does not end there
  end = tokenizer.token_to_id(END_OF_TEXT) if end is None else end
  size = sum(piece.nbytes for piece in text.pieces)
  bar = tqdm(desc="encoding", total=size, unit="B", unit_scale=True, delay=2, leave=False)
  with bar, staging.writing_temporary_files(), tempfile.TemporaryFile() as file:
    for first in range(0, len(text.pieces), _PIECES_AT_ONCE):
      pieces = text.pieces[first : first + _PIECES_AT_ONCE]
      texts = [text.spool.read(piece) for piece in pieces]
      encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
      for piece, encoded in zip(pieces, encodings, strict=True):
        file.write(np.array(encoded.ids + [end] * piece.ends_document, np.int32).data)
        bar.update(piece.nbytes)
    file.flush()
    return np.asarray(np.memmap(file, np.int32, "r"))


def check_enough(training: np.ndarray, held_out: np.ndarray, recipe: Recipe, name: str) -> None:
  if len(training) <= recipe.window or len(held_out) <= recipe.shortest_window:
    raise FnxError(
      f"{name} holds too little text: {len(training)} tokens to train on and {len(held_out)} to"
      f" hold out, for a window of {recipe.window}"
    )


def training_batch(tokens: np.ndarray, recipe: Recipe, step: int) -> np.ndarray:
  """Windows [batch, window + 1]. A function of the step, so a resumed run sees the same data."""
  per_epoch = (len(tokens) - 1) // recipe.window
  slack = len(tokens) - per_epoch * recipe.window
  starts = []
  for index in range(step * recipe.batch, (step + 1) * recipe.batch):
    epoch, place = divmod(index, per_epoch)
    generator = np.random.default_rng((recipe.seed, epoch))
    starts.append(
      generator.integers(slack) + generator.permutation(per_epoch)[place] * recipe.window
    )
  return tokens[np.add.outer(starts, np.arange(recipe.window + 1))]


def held_out_windows(tokens: np.ndarray, window: int) -> np.ndarray:
  """All whole windows [N, window + 1], or a single shorter one if the text fills none."""
  window = min(window, len(tokens) - 1)
  return np.lib.stride_tricks.sliding_window_view(tokens, window + 1)[::window]


def mean_terms(
  evaluate: Callable[[np.ndarray], dict[str, float]], tokens: np.ndarray, window: int, most: int
) -> dict[str, float]:
  """Each loss term's mean over at most `most` windows, spread evenly through the tokens."""
  windows = held_out_windows(tokens, window)
  windows = tqdm(
    windows[:: -(-len(windows) // most)], "evaluating", unit="window", delay=2, leave=False
  )
  results = [evaluate(one[None]) for one in windows]
  return {name: float(np.mean([result[name] for result in results])) for name in results[0]}
