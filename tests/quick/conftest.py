import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory, worker_id):
  """Many experiments compile the same programs. They share them, but only within this run."""
  own = tmp_path_factory.getbasetemp()
  folder = own if worker_id == "master" else own.parent
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "programs"))
    patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    yield
