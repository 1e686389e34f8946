"""Before the kernels first serve on a kind of card, they must give the bundled hashes there."""

import concurrent.futures
import hashlib
import json
import logging
import os
import subprocess
import sys
from typing import Any

from fnx.errors import FnxError
from fnx.ops import arithmetic, probes
from fnx.storage.files import cache_folder
from fnx.storage.staging import write_file
from fnx.system import nvidia


def require_hashes(backend: Any, device: Any) -> None:
  """Only a pass is kept on disk, since the cause of a failure may go away."""
  expected = arithmetic.bundled().calls
  facts = backend.build, device.device_kind, nvidia.driver_version(), expected
  digest = hashlib.sha256(repr(facts).encode()).hexdigest()
  passed = cache_folder() / f"first-contact-{digest[:16]}"
  if passed.exists():
    return
  logging.getLogger("fnx").warning("Checking the CUDA kernels on the %s.", device.device_kind)
  found, failure = _hashes(backend, device)
  if wrong := arithmetic.differing(found, expected):
    fault = "give other bits" if wrong[0] in found else f"fail to run ({failure})"
    raise FnxError(f"on the {device.device_kind}, the CUDA kernels {fault} in the {wrong[0]}")
  passed.parent.mkdir(parents=True, exist_ok=True)
  write_file(passed, b"")


def _hashes(backend: Any, device: Any) -> tuple[arithmetic.Hashes, str]:
  """In another process, because a kernel that faults leaves CUDA unusable in its own."""
  arguments = backend.target, str(backend.sources), str(device.local_hardware_id)
  done = subprocess.run(
    [sys.executable, "-m", "fnx.ops.cuda.probing", *arguments],
    env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    capture_output=True,
    text=True,
  )
  if lines := done.stdout.splitlines():
    failure = [f"status {done.returncode}", *done.stderr.splitlines()][-1]
    return dict(map(json.loads, lines[1:])), failure
  # The card has no room for a second process. The caller may be tracing, which a thread is not.
  with concurrent.futures.ThreadPoolExecutor(1) as pool:
    return pool.submit(dict, probes.hashes(backend)).result(), ""
