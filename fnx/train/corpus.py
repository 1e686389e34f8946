"""A folder of text as a tokenizer and batches of token windows."""

import fnmatch
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm import tqdm

from fnx.errors import FnxError
from fnx.storage.paths import user_path
from fnx.train.recipe import Recipe
from fnx.validation.arguments import checked

END_OF_TEXT = "<|endoftext|>"
HELD_OUT_SHARE = 0.03
_CHARACTERS_AT_ONCE = 2**18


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
  """Tokenizing takes many times a text's size in memory, so a long one is cut, at line ends."""
  try:
    with path.open(encoding="utf-8-sig") as file:
      while piece := file.read(_CHARACTERS_AT_ONCE) + file.readline(_CHARACTERS_AT_ONCE):
        yield piece
  except UnicodeDecodeError as error:
    raise FnxError(f"{path} is not UTF-8 text; convert it, or name it in --exclude") from error


def read_documents(folder: Path, recipe: Recipe, skip: Path | None = None) -> list[str]:
  documents = ["".join(read_pieces(path)) for path in list_files(folder, recipe, skip)]
  if not any(documents):
    raise FnxError(f"{folder} holds no text in files that match {', '.join(recipe.include)}")
  return [document for document in documents if document]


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


def hold_out(documents: Sequence[str]) -> tuple[list[str], list[str]]:
  """Splits off the last few percent of the text. At most one document is cut in two."""
  ends = np.cumsum([len(document) for document in documents])
  border = int(ends[-1] * (1 - HELD_OUT_SHARE))
  index = int(np.searchsorted(ends, border, side="right"))
  cut = len(documents[index]) - int(ends[index] - border)
  training = [*documents[:index], documents[index][:cut]]
  return training, [documents[index][cut:], *documents[index + 1 :]]


@checked
def held_out_documents(data: str | os.PathLike[str], recipe: Recipe) -> list[str]:
  """The text under `data` that a run with this recipe never trains on."""
  return hold_out(read_documents(user_path(data), recipe))[1]


def train_tokenizer(documents: Sequence[str], vocab_size: int) -> Tokenizer:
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
  tokenizer.train_from_iterator(documents, trainer)
  return tokenizer


def encode(tokenizer: Tokenizer, documents: Sequence[str], end: int | None = None) -> np.ndarray:
  tokenizer.encode_special_tokens = True  # a document that spells the token out does not end there
  end = tokenizer.token_to_id(END_OF_TEXT) if end is None else end
  encoded = tokenizer.encode_batch_fast(list(documents), add_special_tokens=False)
  return np.concatenate([np.array([*document.ids, end], np.int32) for document in encoded])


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
