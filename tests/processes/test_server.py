"""`fnx serve` itself, with the bundled model."""

import json
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the server's size in /proc")
def test_a_short_load_gets_the_solo_replies(tmp_path, request):
  command = [sys.executable, "-m", "experiments.serve_load", "--quick", f"--out={tmp_path}"]
  subprocess.run(command, cwd=request.config.rootpath, check=True, timeout=900)
  (soak,) = json.loads((tmp_path / "results.json").read_text())["soak"]
  assert soak["differing"] == 0 and soak["tokens"] > 0
