"""Trees of arrays in Orbax's format, which fnx writes without Orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fnx.weights.formats import orbax_tree


def a_tree():
  params = {"w": jnp.arange(28, dtype=jnp.bfloat16).reshape(7, 4)}
  others = [np.zeros(5, np.uint8), np.arange(70).reshape(2, 5, 7), np.array(True)]
  return {"params": params, "others": others, "optimiser": optax.adamw(1e-3).init(params)}


@pytest.mark.slow
@pytest.mark.parametrize("limit", [12, 2**20])
def test_orbax_restores_what_was_written(limit, tmp_path, monkeypatch):
  import orbax.checkpoint as ocp

  monkeypatch.setattr(orbax_tree, "_CHUNK_ELEMENTS", limit)
  monkeypatch.setattr(orbax_tree, "_COMMIT_BYTES", limit)
  manifest = orbax_tree.write_tree(tmp_path, "tree", a_tree())
  assert (len(manifest.sizes) > 1) == (limit == 12)
  like = jax.tree.map(np.ones_like, a_tree())
  restored = ocp.StandardCheckpointer().restore(tmp_path / "tree", like)
  jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), restored, a_tree())
