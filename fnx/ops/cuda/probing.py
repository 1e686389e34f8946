"""The process in which `first_contact.py` runs the kernels. It prints a line for each hash."""

import json
import sys
from pathlib import Path

import jax

from fnx.ops import probes
from fnx.ops.cuda.backend import Cuda


def main(target: str, sources: str, card: str) -> None:
  device = next(each for each in jax.local_devices() if str(each.local_hardware_id) == card)
  with jax.default_device(device):
    jax.numpy.zeros(2**24).block_until_ready()
    print("There is room on the card.", flush=True)
    for named in probes.hashes(Cuda(target, Path(sources))):
      print(json.dumps(named), flush=True)


if __name__ == "__main__":
  main(*sys.argv[1:])
