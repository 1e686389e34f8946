"""The native gather under ThreadSanitizer."""

import subprocess
import sys
from pathlib import Path

import pytest

from fnx.kernels import build

SANITIZED = "-fsanitize=thread", "-O1", "-g"
# Older sanitizers cannot start at the addresses that newer kernels pick.
FIXED_ADDRESSES = "setarch", "--addr-no-randomize"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_threads_that_gather_from_a_table_that_is_evicted_closed_and_cut_do_not_race(tmp_path):
  program = str(tmp_path / "program")
  (empty := tmp_path / "empty.cc").write_text("int main() {}")
  try:
    build.compile_(*SANITIZED, str(empty), "-o", program)
    subprocess.run([*FIXED_ADDRESSES, program], check=True)
  except (build.BuildError, OSError, subprocess.CalledProcessError):
    pytest.skip("needs ThreadSanitizer")
  main = str(Path(__file__).with_name("gather_main.cc")), f"-I{build.SOURCES}/host"
  build.compile_(*SANITIZED, *main, "host/guarded_file.cc", "host/rows.cc", "-o", program)
  for queues_reads in "01":
    command = [*FIXED_ADDRESSES, program, tmp_path / f"table{queues_reads}", queues_reads]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "0 wrong rows\n")
