import gc
import os
import tempfile

import hypothesis
import pytest

from tests import compiler

pytest.register_assert_rewrite("tests.support")
hypothesis.settings.register_profile("fnx", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("fnx")

# All of a run's processes share their programs, but no test may depend on an earlier run.
if "PYTEST_XDIST_WORKER" not in os.environ and "PYTEST_CURRENT_TEST" not in os.environ:
  _programs = tempfile.TemporaryDirectory(prefix="fnx-programs-")
  os.environ["FNX_PROGRAM_CACHE"] = _programs.name
  compiler.hurry()
os.environ["FNX_TRUST_EDITS"] = "1"
for _name in ("JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"):
  os.environ.pop(_name, None)

# No test may reach the Hub. Those that need one start their own on the loopback address.
os.environ["HF_HUB_OFFLINE"] = "1"

_IN_OWN_PROCESSES = "emulated", "processes", "quick"
_OPTIMISED = "fullsize", "parity"
# Files that use the same programs run in the same worker, or both would compile them at once.
_TOGETHER = {
  "test_batches": "test_engine",
  "test_default_drafts": "test_engine",
  "test_growth": "test_engine",
  "test_interrupts": "test_engine",
  "test_logprobs": "test_engine",
  "test_prefixes": "test_engine",
  "test_programs": "test_engine",
  "test_rehearsals": "test_engine",
  "test_replies": "test_engine",
  "test_table_requests": "test_engine",
  "test_clients": "test_chat",
  "test_evaluation": "test_chat",
  "test_serve": "test_chat",
  "test_steering": "test_chat",
  "test_ways_in": "test_chat",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
  """Long tests go first, so that the workers end together and seldom change XLA's effort."""
  for item in items:
    if item.path.parent.name in _OPTIMISED:
      item.add_marker("optimised")
    if item.path.parent.name not in _IN_OWN_PROCESSES or item.path.stem == "test_cuda":
      group = _TOGETHER.get(item.path.stem, item.path.stem) + "_optimised" * _is_optimised(item)
      item.add_marker(pytest.mark.xdist_group(group))
  items.sort(key=lambda item: (item.path.parent.name == "tests", not _is_optimised(item)))


def _is_optimised(item):
  return bool(item.get_closest_marker("optimised"))


@pytest.fixture(autouse=True)
def compiler_effort(request):
  compiler.optimise(_is_optimised(request.node))


@pytest.fixture(autouse=True, scope="session")
def fixed_drafts():
  """A request without a depth gets 3 drafts, as in several processes, so that tests repeat."""
  from fnx.engine import drafting

  real, drafting.may_follow_timings = drafting.may_follow_timings, lambda: False
  return real


@pytest.fixture
def drafts_by_timings(fixed_drafts, monkeypatch):
  """What users get."""
  monkeypatch.setattr("fnx.engine.drafting.may_follow_timings", fixed_drafts)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
  """Tracing makes many objects, and the collector would walk all of them again and again."""
  gc.collect()
  gc.freeze()
  gc.set_threshold(20_000)
