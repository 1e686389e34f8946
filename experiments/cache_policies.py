"""Runs cache policies over a recording of the experts and the table rows that each token used.

The hits are simulated, a token at a time. As on a card, each layer has the same number of slots for
its experts. The rows share one cache. A first use misses under every policy.
"""

import json
from typing import Any

import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import report
from experiments.support.cache_policies import POLICIES, Steps
from fnx.storage.paths import read_text
from fnx.train import held_out_documents, standard_library

RECORDING = flags.DEFINE_string(
  "recording", None, "What `fnx generate --routing` printed; else one is made of held-out code."
)
TOKENS = flags.DEFINE_integer("tokens", 8192, "How many to record.", lower_bound=2)
_WINDOW = 1024
_SIZES = 7

Recording = tuple[np.ndarray, np.ndarray]  # experts [T, layers, K], and rows [T, PLE layers, heads]


def recorded(count: int) -> Recording:
  engine = fnx.load(report.checkpoint(tokenizer=True, draft_head=False))
  text = "".join(held_out_documents(*standard_library()))
  tokens = engine.encode(text[: 8 * count])[:count]
  scores = engine.logprobs(np.array_split(tokens, -(-len(tokens) // _WINDOW)), routing=True)
  return _joined([vars(each) for each in scores])


def read(path: str) -> Recording:
  try:
    return _joined([json.loads(line) for line in read_text(path).splitlines() if line.strip()])
  except (ValueError, KeyError, TypeError) as error:
    raise fnx.FnxError(f"{path} is not what `fnx generate --routing` prints: {error}") from error


def _joined(results: list[dict[str, Any]]) -> Recording:
  experts, rows = (np.concatenate([x[name] for x in results]) for name in ("experts", "table_rows"))
  return experts, rows


def hit_rates(caches: list[Steps]) -> list[dict[str, Any]]:
  """A row for each size, up to that which holds all that is ever used."""
  asked = sum(len(set(step)) for steps in caches for step in steps)
  most = max(len({item for step in steps for item in step}) for steps in caches)
  least = max(len(caches[0][0]), most // 2**_SIZES)
  rows = []
  for slots in tqdm(np.unique(np.geomspace(least, most, _SIZES).round()), "sizes", leave=False):
    misses = {
      x: sum(sum(run(steps, int(slots))) for steps in caches) for x, run in POLICIES.items()
    }
    rows.append({"slots": int(slots)} | {x: 100 * (1 - n / asked) for x, n in misses.items()})
  return rows


def main() -> None:
  report.refuse_with_model(RECORDING)
  count = 200 if report.QUICK.value else TOKENS.value
  experts, rows = read(RECORDING.value) if RECORDING.value else recorded(count)
  layers = [
    [[x for x in step if x >= 0] for step in layer] for layer in experts.swapaxes(0, 1).tolist()
  ]
  tables = {"percent_of_experts_hit": hit_rates(list(layers))}
  if rows.size:
    tables["percent_of_rows_hit"] = hit_rates(rows.swapaxes(0, 1).tolist())
  report.publish(tables, tokens=len(experts))
  labels = ("Routed experts", "slots in each layer", "linear"), ("Table rows", "rows held", "log")
  with report.plot("cache_policies", len(tables)) as panels:
    for axes, table, (title, size, scale) in zip(panels, tables.values(), labels, strict=False):
      for policy in POLICIES:
        axes.plot([x["slots"] for x in table], [x[policy] for x in table], ".-", label=policy)
      axes.set(title=title, xlabel=size, xscale=scale, ylabel="hits, % (simulated)", ylim=(0, 102))
    report.legend(*panels, columns=2)


if __name__ == "__main__":
  report.run(main)
