"""Container limits, the kernel cache, and paths as shells pass them."""

import json
import os
import threading

import jax
import numpy as np
import pytest

import fnx
from fnx.cli import main
from fnx.ops.cpu import library
from fnx.ple import TableOptions
from fnx.system import machine
from fnx.weights import read_table
from tests.support import FIXTURES, TINY

V2 = "30 25 0:26 {root} {top} rw - cgroup2 cgroup2 rw"
V1 = """31 25 0:27 {root} {top}/memory rw shared:9 - cgroup cgroup rw,memory
32 25 0:28 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"""


@pytest.mark.parametrize(
  ("mounts", "root", "groups", "files", "limits"),
  [
    (V2, "/", "0::/", {"memory.max": "5000", "cpu.max": "350000 100000"}, (5000, 3)),
    (V2, "/", "0::/", {"memory.max": "max", "cpu.max": "max 100000"}, (None, 64)),
    (
      V2,
      "/",
      "0::/job/step",
      {"job/memory.max": "7000", "job/step/memory.max": "max", "job/step/cpu.max": "5 100"},
      (7000, 1),
    ),
    (
      V1,
      "/docker/x",
      "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x",
      {
        "memory/memory.limit_in_bytes": "9000",
        "cpu,cpuacct/cpu.cfs_quota_us": "200",
        "cpu,cpuacct/cpu.cfs_period_us": "100",
      },
      (9000, 2),
    ),
    (
      V1,
      "/",
      "4:memory:/slurm/job\n3:cpu,cpuacct:/",
      {
        "memory/memory.limit_in_bytes": str(2**63 - 4096),
        "memory/slurm/job/memory.limit_in_bytes": "4000",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100",
      },
      (4000, 64),
    ),
    ("", "/", "", {}, (None, 64)),
  ],
)
def test_limits_of_both_cgroup_versions(mounts, root, groups, files, limits, tmp_path, monkeypatch):
  files = {f"top/{name}": text for name, text in files.items()}
  files |= {"cgroup": groups, "mountinfo": mounts.format(root=root, top=tmp_path / "top")}
  for name, text in files.items():
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text + "\n" * bool(text))
  monkeypatch.setattr(machine, "_PROC", tmp_path)
  monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
  physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
  assert (machine.memory_bytes(), machine.cores()) == (limits[0] or physical, limits[1])


def test_the_plan_the_table_and_the_kernels_follow_those_limits(monkeypatch):
  monkeypatch.setattr(machine, "memory_bytes", lambda: 100)
  monkeypatch.setattr(machine, "cores", lambda: 3)
  monkeypatch.delenv("FNX_THREADS", raising=False)
  assert fnx.engine.plan(TINY, 9).device == 100 or jax.default_backend() != "cpu"
  assert library._default_threads() == 3
  with pytest.raises(fnx.FnxError, match="cannot prewarm"):
    read_table(table_options=TableOptions(prewarm=True))


def test_each_ffi_version_has_a_kernel_cache_of_its_own(tmp_path, monkeypatch):
  own = library._cache()
  header = tmp_path / "xla/ffi/api/c_api.h"
  header.parent.mkdir(parents=True)
  header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 99\n")
  monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
  assert library._cache() == own.with_name("ffi-0.99") != own
  assert own.name.startswith("ffi-0.")


@pytest.fixture(params=["home", "pipe"])
def given(request, tmp_path, monkeypatch):
  """Makes a path for some bytes, as `~/file` or as a named pipe."""
  monkeypatch.setenv("HOME", str(tmp_path))

  def give(content):
    path = tmp_path / f"input{len(os.listdir(tmp_path))}"
    if request.param == "home":
      path.write_bytes(content)
      return f"~/{path.name}"
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=(content,), daemon=True).start()
    return str(path)

  return give


def npy(array, folder):
  np.save(folder / "array.npy", array)
  return (folder / "array.npy").read_bytes()


def test_configs_and_traces_come_from_home_or_a_pipe(given, capsys):
  main(["plan", f"--config={given(json.dumps(TINY.to_dict()).encode())}", "--context=9"])
  trace = (FIXTURES / "trace_v1.safetensors").read_bytes()
  main(["diff", given(trace), given(trace)])
  printed = capsys.readouterr().out
  assert "It fits" in printed and "The traces agree" in printed
  assert fnx.memory.Trace.load(given((FIXTURES / "memory_trace_v1.json").read_bytes())).events


def test_tokens_text_and_hotness_come_from_home_or_a_pipe(given, tmp_path):
  main(["table", "hotness", f"--data={given(b'import os')}", "--out=~/text.npy"])
  ids = npy(fnx.load().encode("import os"), tmp_path)
  main(["table", "hotness", f"--tokens={given(ids)}", "--out=~/ids.npy"])
  listed = np.load(tmp_path / "ids.npy")
  np.testing.assert_array_equal(listed, np.load(tmp_path / "text.npy"))
  table = read_table(table_options=TableOptions(hotness=given(npy(listed, tmp_path))))
  table.records(listed, counters := fnx.ple.Counters())
  assert counters.ngram_cache_hits == len(listed)


@pytest.mark.parametrize(
  ("keyword", "name"), [("source", "m"), ("source", "m.gguf"), ("table_file", "rows")]
)
def test_a_pipe_is_refused_for_what_is_read_in_place(keyword, name, tmp_path):
  os.mkfifo(tmp_path / name)
  with pytest.raises(fnx.FnxError, match="read in place"):
    read_table(**{keyword: tmp_path / name})
