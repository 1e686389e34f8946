"""Quantised weights on 4 virtual devices, and on 2 processes over loopback."""

import dataclasses
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import fnx
from fnx import FnxError
from fnx.reference import ReferenceDecoder
from fnx.weights import read
from tests import gguf_packs
from tests.processes.on_a_mesh import PROMPT
from tests.quantised_packs import CONFIG, write_pack
from tests.test_adapters import random_adapter


def launch(request, devices, *arguments, module="tests.processes.on_a_mesh"):
  flags = f"--xla_force_host_platform_device_count={devices} --xla_backend_optimization_level=0"
  return subprocess.Popen(
    [sys.executable, "-m", module, *arguments],
    env=os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"},
    cwd=request.config.rootpath,
    stdout=subprocess.PIPE,
  )


def free_address():
  with socket.create_server(("127.0.0.1", 0)) as free:
    return f"127.0.0.1:{free.getsockname()[1]}"


def last_lines(running):
  try:
    return [json.loads(process.communicate(timeout=400)[0].splitlines()[-1]) for process in running]
  finally:
    for process in running:
      process.kill()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_mesh_computes_the_same_function_and_drafted_equals_serial(processes, tmp_path, request):
  write_pack(tmp_path, "mlx")
  if processes == 1:
    running = [launch(request, 4, tmp_path)]
  else:
    address = free_address()
    running = [launch(request, 1, tmp_path, address, str(i)) for i in range(2)]
  reports = last_lines(running)
  drafted, serial = reports[0]["drafted"], reports[0]["serial"]
  assert (drafted["tokens"], drafted["logits"]) == (serial["tokens"], serial["logits"])
  assert processes > 1 or reports[0]["batched"] == [drafted["tokens"], drafted["tokens"][:9]]
  assert drafted["accepted"] and all(report["drafted"] == drafted for report in reports)
  weights = read(tmp_path, dtype="float32")
  expected = ReferenceDecoder(CONFIG, weights.tensors()).score([*PROMPT, *serial["tokens"][:-1]])
  np.testing.assert_allclose(serial["logits"], expected[[len(PROMPT) - 1, -1]], rtol=0, atol=5e-5)
  alone = fnx.Engine(weights)
  if alone.arithmetic:
    on_one_device = alone.score([*PROMPT, *serial["tokens"][:-1]])[[len(PROMPT) - 1, -1]]
    assert serial["logits"] == on_one_device.tolist()
  for process, report in enumerate(reports):
    assert report["tokens_gathered"] * CONFIG.ngram_heads == drafted["rows"] + serial["rows"]
    assert report["shares_read"] == ([0, 1, 2, 3] if processes == 1 else [process])
    assert report["experts_per_device"] == ([1] * 4 if processes == 1 else [2])


def test_an_adapter_on_a_mesh_has_the_same_bits_under_grad_and_one_devices_gradients(
  tmp_path, request
):
  config = dataclasses.replace(CONFIG, layer_types=CONFIG.layer_types[1:], mtp_num_hidden_layers=0)
  write_pack(tmp_path / "model", "mlx", config)
  random_adapter(config).save(tmp_path / "lora")
  module = "tests.processes.gradients_on_a_mesh"
  (report,) = last_lines([launch(request, 2, tmp_path / "model", tmp_path / "lora", module=module)])
  assert report["under_grad"] == report["scored"] == report["on_one_device"]
  assert report["largest_error"] < 1e-3


def test_low_bit_projections_keep_their_own_types_on_a_mesh(tmp_path, request):
  gguf_packs.write(tmp_path / "m.gguf", gguf_packs.LOW_BIT_TYPES)
  module = "tests.processes.low_bits_on_a_mesh"
  (report,) = last_lines([launch(request, 2, tmp_path / "m.gguf", module=module)])
  assert report["spread"] == report["alone"]


def test_the_command_line_joins_two_processes(tmp_path, request):
  write_pack(
    tmp_path / "model", "mlx", dataclasses.replace(CONFIG, layer_types=CONFIG.layer_types[:1])
  )
  np.save(tmp_path / "prompt.npy", PROMPT)
  flags = [
    *(f"--model={tmp_path}/model", f"--tokens={tmp_path}/prompt.npy", "--dtype=float32", "--json"),
    *("--depth=0", "--max_tokens=6", "--stop_tokens="),
    *(f"--coordinator={free_address()}", "--processes=2"),
  ]
  running = [
    launch(request, 1, "generate", *flags, f"--process_id={i}", module="fnx") for i in (0, 1)
  ]
  first, second = (result["tokens"] for result in last_lines(running))
  weights = read(tmp_path / "model", dtype="float32")
  logits = ReferenceDecoder(weights.config, weights.tensors()).score([*PROMPT, *first[:-1]])
  assert first == second == logits[-6:].argmax(1).tolist()
  assert [process.returncode for process in running] == [0, 0]


def test_a_mesh_of_more_devices_than_there_are_is_refused():
  with pytest.raises(FnxError, match="a mesh of 999 devices"):
    read(mesh=999)
