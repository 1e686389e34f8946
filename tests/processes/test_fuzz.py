import subprocess
import sys


def test_mutated_files_are_read_or_refused_within_the_caps(request):
  """`make fuzz` tries many more."""
  command = [sys.executable, "-m", "tests.fuzz", "12"]
  done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
  assert (done.returncode, done.stdout) == (0, "0 faults in 336 files\n"), done.stderr
