"""List the table rows that a phrase reads, and what else in a corpus reads them."""

import collections
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from absl import flags

from fnx.cli import corpora, inputs
from fnx.engine import Validator
from fnx.errors import FnxError
from fnx.ple import Table, TableOptions, sharing
from fnx.ple.hashing import with_blank_history
from fnx.weights import Checkpoint


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_source_flag(values)
  flags.DEFINE_string("prompt", None, "The phrase.", values)
  flags.DEFINE_list("prompt_ids", None, "ID,ID in place of its text.", values)
  corpora.define_flags(values)
  flags.DEFINE_integer("top", 3, "How many other n-grams to name.", 0, None, values)
  flags.DEFINE_bool("json", False, "Print JSON Lines in place of the text.", values)


def run(values: flags.FlagValues) -> None:
  if (values.prompt is None) == (values.prompt_ids is None):
    raise FnxError("give either --prompt=TEXT or --prompt_ids=ID,ID")
  if not all(map(str.isdecimal, values.prompt_ids or ())):
    raise FnxError(f"--prompt_ids takes token ids, not {','.join(values.prompt_ids)}")
  has_corpus = values.data is not None or values.tokens is not None
  if has_corpus:
    corpora.check_flags(values)
  checkpoint = Checkpoint(values.model, draft_head=False)
  if not checkpoint.config.ple_layer_ids:
    raise FnxError("this model has no n-gram table")
  validator = Validator(checkpoint)
  tokens = validator.encode(values.prompt or list(map(int, values.prompt_ids or ()))).tokens
  table = checkpoint.table(TableOptions(cache_bytes=0, hotness=False))
  readers = None
  if has_corpus:
    documents = corpora.documents(values, checkpoint.files)
    readers = sharing.readers_of(table, table.row_ids(tokens), documents)

  def spelt(ngram: sharing.Ngram) -> list[Any]:
    if not (tokenizer := validator.tokenizer):
      return list(ngram)
    return [tokenizer.token_bytes(token).decode(errors="backslashreplace") for token in ngram]

  for entry in _entries(table, tokens, readers, spelt, values.top):
    print(json.dumps(entry) if values.json else _described(entry))


def _entries(
  table: Table,
  tokens: np.ndarray,
  readers: sharing.Readers | None,
  spelt: Callable[[sharing.Ngram], list[Any]],
  top: int,
) -> Iterator[dict[str, Any]]:
  """One for each n-gram of the phrase, in each PLE layer."""
  config = table.config
  started = with_blank_history(config, tokens)
  shape = len(tokens), len(table.hashes), config.ngram_size - 1
  by_ngram = table.row_ids(tokens).reshape(*shape, -1)
  for position, layer, order in np.ndindex(shape):
    ngram = sharing.ngram_at(table, started, position, order * config.heads_per_ngram)
    rows = by_ngram[position, layer, order].tolist()
    entry = {"position": position, "layer": layer, "ngram": spelt(ngram), "rows": rows}
    if readers is not None:
      others = sum((readers[layer, row] for row in rows), collections.Counter[sharing.Ngram]())
      entry["occurrences"] = others.pop(ngram, 0) // len(rows)
      entry["other_reads"] = others.total()
      entry["others"] = [{"ngram": spelt(x), "reads": n} for x, n in others.most_common(top)]
    yield entry


def _described(entry: dict[str, Any]) -> str:
  def shown(ngram: list[Any]) -> str:
    return " ".join(map(repr, ngram))

  layer = f" in PLE layer {entry['layer']}" * bool(entry["layer"])
  lines = [f"{entry['position']}: {shown(entry['ngram'])}{layer}"]
  lines.append(f"  reads rows {', '.join(map(str, entry['rows']))}")
  if "others" in entry:
    lines.append(
      f"  in the corpus: {entry['occurrences']:,} times itself,"
      f" and {entry['other_reads']:,} reads of those rows by other n-grams"
    )
    lines += [f"  {other['reads']:>9,}  {shown(other['ngram'])}" for other in entry["others"]]
  return "\n".join(lines)
