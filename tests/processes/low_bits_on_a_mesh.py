"""Run by test_sharding: the products of a mesh beside one device's, where formats are mixed."""

import json
import sys

import numpy as np

from fnx import ops
from fnx.weights import read
from fnx.weights.digests import weights_digest
from fnx.weights.tree import nbytes


def outcome(path, mesh):
  weights = read(path, mesh=mesh)
  params = weights.params
  x, ids = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32), np.arange(4)
  outputs = [
    ops.expert_matmul(x, ids, params["layers_0"]["mlp"]["experts"]["gate_up_proj"]),
    ops.matmul(x, params["layers_1"]["self_attn"]["indexer"]["index_qk_proj"]["weight"]),
    ops.matmul(x, params["layers_1"]["self_attn"]["q_proj"]["weight"]),
  ]
  return [nbytes(params), weights_digest(weights), *(np.asarray(x).tolist() for x in outputs)]


if __name__ == "__main__":
  print("\n" + json.dumps({"spread": outcome(sys.argv[1], 2), "alone": outcome(sys.argv[1], None)}))
