"""Printing a reply while it is decoded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import fnx


def print_generation(
  engine: fnx.Engine, prompt: np.ndarray, lead: str = "", **settings: Any
) -> fnx.Generation:
  """Streams `lead` and then text to standard output, or token ids where there is no tokenizer."""
  shown = 0

  def as_ids(tokens: Sequence[int]) -> str:
    return (" " if shown else "") + " ".join(map(str, tokens))

  decode = engine.tokenizer.streaming_decoder() if engine.tokenizer else as_ids

  def show(tokens: list[int]) -> None:
    nonlocal shown, lead
    text = decode(tokens)
    shown += len(text)
    print(lead + text, end="", flush=True)
    lead = ""

  result = engine.generate(prompt, on_tokens=show, **settings)
  print((result.text or "")[shown:])  # what the stream still held back
  return result


def describe_rounds(result: fnx.Generation) -> str:
  return (
    f"{result.tokens_per_round:.2f} tokens per round"
    f" ({result.rounds} rounds, {result.accepted} of {result.drafted} drafts accepted)"
  )


def describe_rows(result: fnx.Generation) -> str:
  return (
    f"{result.ngram_rows} n-gram rows = {result.ngram_dedup_rows} duplicates"
    f" + {result.ngram_cache_hits} cache hits + {result.ngram_disk_reads} file reads"
  )
