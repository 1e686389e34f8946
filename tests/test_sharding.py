"""Quantised weights on 4 virtual devices, and on 2 processes over loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from fnx import FnxError
from fnx.reference import ReferenceDecoder
from fnx.weights import read
from tests.on_a_mesh import PROMPT
from tests.quantised_packs import CONFIG, write_pack


def launch(request, devices, *arguments):
  flags = f"--xla_force_host_platform_device_count={devices} --xla_backend_optimization_level=0"
  return subprocess.Popen(
    [sys.executable, "-m", "tests.on_a_mesh", *arguments],
    env=os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
    cwd=request.config.rootpath,
    stdout=subprocess.PIPE,
  )


@pytest.mark.parametrize("processes", [1, 2])
def test_a_mesh_computes_the_same_function_and_drafted_equals_serial(processes, tmp_path, request):
  write_pack(tmp_path, "mlx")
  if processes == 1:
    running = [launch(request, 4, tmp_path)]
  else:
    with socket.create_server(("127.0.0.1", 0)) as free:
      address = f"127.0.0.1:{free.getsockname()[1]}"
    running = [launch(request, 1, tmp_path, address, str(i)) for i in range(2)]
  try:
    reports = [
      json.loads(process.communicate(timeout=400)[0].splitlines()[-1]) for process in running
    ]
  finally:
    for process in running:
      process.kill()

  drafted, serial = reports[0]["drafted"], reports[0]["serial"]
  assert (drafted["tokens"], drafted["logits"]) == (serial["tokens"], serial["logits"])
  assert drafted["accepted"] and all(report["drafted"] == drafted for report in reports)
  weights = read(tmp_path, dtype="float32")
  expected = ReferenceDecoder(CONFIG, weights.tensors()).score([*PROMPT, *serial["tokens"][:-1]])
  np.testing.assert_allclose(serial["logits"], expected[[len(PROMPT) - 1, -1]], rtol=0, atol=5e-5)
  for process, report in enumerate(reports):
    assert report["tokens_gathered"] * CONFIG.ngram_heads == drafted["rows"] + serial["rows"]
    assert report["shares_read"] == ([0, 1, 2, 3] if processes == 1 else [process])
    assert report["experts_per_device"] == ([1] * 4 if processes == 1 else [2])


def test_a_mesh_of_more_devices_than_there_are_is_refused():
  with pytest.raises(FnxError, match="a mesh of 999 devices"):
    read(mesh=999)
