import os

import hypothesis
import jax
import pytest

pytest.register_assert_rewrite("tests.support")
hypothesis.settings.register_profile("fnx", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("fnx")

# The command line keeps compiled programs on disk, but no test may depend on an earlier run.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)

# No test may reach the Hub. Those that need one start their own on the loopback address.
os.environ["HF_HUB_OFFLINE"] = "1"

# Files that use the same compiled programs run in the same worker.
_TOGETHER = {
  "test_batches": "test_engine",
  "test_table_requests": "test_engine",
  "test_interrupts": "test_engine",
  "test_logprobs": "test_engine",
  "test_serve": "test_chat",
  "test_steering": "test_chat",
  "test_ways_in": "test_chat",
  "test_growth": "test_engine",
  "test_prefixes": "test_engine",
  "test_state_machine": "test_exactness",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
  for item in items:
    item.add_marker(pytest.mark.xdist_group(_TOGETHER.get(item.path.stem, item.path.stem)))


@pytest.fixture(scope="module")
def quick_compiles():
  """Halves compile time, for files that test plumbing. Tests of the kernels must not use it."""
  jax.config.update("jax_disable_most_optimizations", True)
  yield
  jax.config.update("jax_disable_most_optimizations", False)
