"""Run by test_sharding in processes of their own, since JAX fixes its devices when it starts."""

import json
import sys

import jax
import numpy as np

import fnx
from fnx.ple import Table
from fnx.weights import sharding

PROMPT = np.random.default_rng(0).integers(67, size=14)
SETTINGS = {"max_tokens": 20, "temperature": 3.0, "stop_tokens": []}


def main(folder, coordinator=None, process=None):
  if coordinator:
    jax.distributed.initialize(coordinator, 2, int(process))
  shares, gathered, read_share, gather = [], [], sharding.read_share, Table.gather
  sharding.read_share = lambda *args: shares.append(args[2:]) or read_share(*args)
  Table.gather = lambda *args: gathered.append(len(args[1]) - 2) or gather(*args)
  engine = fnx.load(folder, dtype="float32", mesh=jax.device_count(), prefix_budget=2**30)

  def run(depth):
    engine.prefixes.clear()
    batch = engine.batch(1)
    ticket = batch.submit(PROMPT, depth=depth, **SETTINGS)
    result = ticket.result()
    logits = [entry.arrays["logits"].ravel().tolist() for entry in engine.prefixes]
    return {
      "tokens": result.tokens,
      "logits": logits,
      "accepted": result.accepted,
      "rows": result.ngram_rows,
    }

  experts = engine.weights.params["layers_0"]["mlp"]["experts"]["down_proj"].whole.codes
  report = {
    "drafted": run(3),
    "serial": run(0),
    "tokens_gathered": sum(gathered),
    "shares_read": sorted({index for index, count in shares if count > 1}),
    "experts_per_device": [len(np.asarray(shard.data)) for shard in experts.addressable_shards],
  }
  if not coordinator:
    batch = engine.batch(2)
    tickets = [batch.submit(PROMPT, **SETTINGS | {"max_tokens": count}) for count in (20, 9)]
    report["batched"] = [ticket.result().tokens for ticket in tickets]
  print("\n" + json.dumps(report))


if __name__ == "__main__":
  main(*sys.argv[1:])
