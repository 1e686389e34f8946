"""Printing a reply while it is decoded."""

import re
from typing import Any

import numpy as np

import fnx
from fnx.images.prompts import Prompt


def print_generation(
  engine: fnx.Engine, prompt: Prompt, lead: str = "", **settings: Any
) -> fnx.Generation:
  """Streams `lead` and then text to standard output, or token ids where there is no tokenizer."""
  gap = ""
  for delta in engine.stream(prompt, **settings):
    text = delta.text if engine.tokenizer else gap + " ".join(map(str, delta.tokens))
    print(lead + text, end="", flush=True)
    lead = ""
    gap = " "
  print()
  assert delta.result
  return delta.result


def as_json(result: fnx.Generation) -> dict[str, Any]:
  """What was not asked for is left out, and so is what only Python has a use for."""
  fields = {x: y for x, y in vars(result).items() if x not in ("sampling", "request_id")}
  is_optional = re.compile(".*logprobs|experts|table_rows").fullmatch
  return {
    name: value.tolist() if isinstance(value, np.ndarray) else value
    for name, value in fields.items()
    if value is not None or not is_optional(name)
  }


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
