"""How large should the row cache be, does seeding help, and can a round be guessed ahead?

Hit rates are among the distinct rows of each gather, over 32,000 tokens of Python, with the
published hash sizes and 100-byte rows. The hotness file is counted on 1.7 million other tokens. The
bundled vocabulary is small, so its n-grams repeat more than the real model's would. `--text` takes
your own file. Guessing lets the draft head run on past the current round, for which MTPLX
published 7%.
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import disk, report
from experiments.support.prompts import held_out_prompts
from experiments.support.published import PUBLISHED
from fnx.ple import Counters, HostGather, Table, TableOptions, rank_rows
from fnx.speculative import Cursor, Decoder, MtpDrafter, Sampler
from fnx.train import standard_library
from fnx.weights import read_table

_TEXT = flags.DEFINE_string("text", None, "A UTF-8 file; else Python's standard library.")
_DEPTH = 3
_PROMPT = 64


def hit_rates(engine: fnx.Engine, folder: Path) -> list[dict[str, Any]]:
  """The end of the text is read a round at a time, and the rest of it makes the hotness file."""
  quick = report.QUICK.value
  paths = [Path(_TEXT.value)] if _TEXT.value else sorted(standard_library()[0].glob("*.py"))
  try:
    text = "".join(path.read_text("utf-8-sig") for path in paths[:: 20 if quick else 1])
  except UnicodeDecodeError as error:
    raise fnx.FnxError(f"--text is not UTF-8: {error}") from error
  assert engine.tokenizer
  tokens = np.array(engine.tokenizer.encode(text))
  if (count := min(len(tokens) // 2, 2000 if quick else 32_000)) < 16:
    raise fnx.FnxError("--text must hold at least 32 tokens")
  corpus = tokens[:-count]
  read = tokens[-count:]

  # The published table's size and row width, so that collisions and bytes are the real ones.
  own = engine.config
  config = dataclasses.replace(PUBLISHED, vocab_size=own.vocab_size, eos_token_id=own.eos_token_id)
  disk.write_regions(folder, config, sparse=True)
  np.save(folder / "seed.npy", rank_rows(config, [corpus]))
  results = []
  for mib in tqdm((1, 4) if quick else (1, 4, 16, 64, 256), "cache sizes", leave=False):
    row: dict[str, Any] = {"cache_mib": mib}
    for name, hotness in (("empty", False), ("seeded", folder / "seed.npy")):
      options = TableOptions(cache_bytes=mib * 2**20, hotness=hotness)
      counters = Counters()
      with read_table(folder, table_options=options) as table:
        for ids in np.array_split(table.hashes[0].row_ids(read), len(read) // (_DEPTH + 1)):
          table.records(ids.ravel(), counters)
      asked = counters.ngram_cache_hits + counters.ngram_disk_reads
      row[f"{name}_hit_percent"] = 100 * counters.ngram_cache_hits / asked
    results.append({**row, "corpus_tokens": len(corpus), "tokens_read": len(read)})
  return results


class Recorder(Table):
  latest: np.ndarray

  def gather(self, tokens: np.ndarray, counters: Counters | None = None) -> np.ndarray:
    self.latest = np.array(tokens)
    return super().gather(tokens, counters)


def guessing(engine: fnx.Engine) -> list[dict[str, Any]]:
  """While a round is verified, the head drafts on as if all of it will be accepted."""
  table = Recorder(engine.config, engine.weights.table.stored)
  params = engine.weights.params
  decoder = Decoder(engine.model, HostGather(table), MtpDrafter(engine.model))
  one_round = jax.jit(decoder.round, static_argnums=3)
  prefill = jax.jit(decoder.prefill)
  deep = 2 * _DEPTH + 1

  def rows_of(outputs: Any, skip: int = 0) -> set[int]:
    jax.block_until_ready(outputs)
    return set(table.hashes[0].row_ids(table.latest[skip:]).ravel().tolist())

  needed = hits = new = new_hits = 0
  prompts = held_out_prompts(engine, 2 if report.QUICK.value else 24, _PROMPT)
  for seed, prompt in enumerate(tqdm(prompts, "guessing", leave=False)):
    context, *_ = prefill(params, decoder.start(1, 512), prompt[None], np.array([_PROMPT]))
    seen = rows_of(context)
    guess = None
    cursor = Cursor.of(
      Sampler.of(engine.config.vocab_size, temperature=0.7, seed=seed), 400, _DEPTH
    )
    cursor, _ = decoder.begin(context.logits, context.state.length, cursor)
    for _ in range(40):
      ahead = one_round(params, context, cursor.replace(depth=np.array([deep], np.int32)), deep)
      next_guess = rows_of(ahead, skip=_DEPTH + 1)
      context, cursor, _ = one_round(params, context, cursor, deep)
      rows = rows_of(context)
      if guess is not None:
        needed = needed + len(rows)
        hits = hits + len(rows & guess)
        new = new + len(rows - seen)
        new_hits = new_hits + len(rows & guess - seen)
      seen = seen | rows
      guess = next_guess
  return [
    {"next_round": "all rows", "guessed_percent": 100 * hits / needed},
    {"next_round": "rows not read before", "guessed_percent": 100 * new_hits / new},
  ]


def main() -> None:
  engine = fnx.load(report.checkpoint(tokenizer=True, draft_head=True, table=True))
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    rates = hit_rates(engine, Path(folder))
  report.publish({"hit_rates": rates, "guessing": guessing(engine)})
  with report.plot("ple_cache") as (axes,):
    for name in ("empty", "seeded"):
      percents = [row[f"{name}_hit_percent"] for row in rates]
      sizes = [row["cache_mib"] for row in rates]
      axes.semilogx(sizes, percents, "o-", base=2, label=f"the cache starts {name}")
    axes.set(xticks=sizes, xticklabels=sizes, xlabel="cache size, MiB", title="The row cache")
    axes.set(ylabel="hits, % of a round's distinct rows", ylim=(0, 100))
    report.legend(axes)


if __name__ == "__main__":
  report.run(main)
