"""Run by test_sharding in a process of its own, with two devices."""

import json
import sys

import jax
import numpy as np

import fnx
from fnx.ple import HostGather
from fnx.train import token_logprobs
from fnx.weights import Checkpoint, read

TOKENS = np.random.default_rng(0).integers(67, size=14)


def main(model, lora):
  engine = fnx.load(model, adapter=lora, dtype="float32", mesh=2)

  def gradients(mesh):
    base = read(model, dtype="float32", mesh=mesh)

    def total(adapter, params):
      gather = HostGather(base.table, base.mesh)
      each = token_logprobs(engine.model, adapter.apply(params), TOKENS[None], gather)[0]
      return each.sum(), each

    adapter = Checkpoint(model, adapter=lora).adapter
    return jax.device_get(jax.jit(jax.grad(total, has_aux=True))(adapter, base.params))

  spread, logprobs = gradients(2)
  alone, on_one_device = gradients(None)
  errors = jax.tree.map(lambda a, b: abs(a - b).max() / abs(b).max(), spread, alone)
  report = {
    "scored": engine.logprobs([TOKENS])[0].logprobs,
    "under_grad": logprobs.tolist(),
    "on_one_device": on_one_device.tolist(),
    "largest_error": float(np.max(jax.tree.leaves(errors))),
  }
  print("\n" + json.dumps(report))


if __name__ == "__main__":
  main(*sys.argv[1:])
