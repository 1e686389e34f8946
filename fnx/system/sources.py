"""The source files that the engine's programs are traced from, and whether anyone has edited them.

As shipped, they read nothing but their arguments, so an equal call gives an equal program. An edit
may read a flag or a file, and then only tracing can tell. `make vouch` declares that none does.
"""

import hashlib
import os
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_VOUCHED = Path(__file__).with_suffix(".sha256")
_TRACED = (
  "fnx/*config.py",
  "fnx/engine/steps.py",
  "fnx/gain/offers.py",
  "fnx/gain/resting.py",
  "fnx/gain/shortlists.py",
  "fnx/kernels/formats/*.py",
  "fnx/kernels/opcodes.py",
  "fnx/model/*.py",
  "fnx/ops/**/*.py",
  "fnx/ple/callback.py",
  "fnx/programs/program.py",
  "fnx/speculative/*.py",
  "fnx/storage/forms.py",
  "fnx/storage/gguf_blocks.py",
  "fnx/storage/quantised.py",
  "fnx/system/decimals.py",
  "fnx/translation/*.py",
)
_FILES = sorted(path.relative_to(_ROOT) for pattern in _TRACED for path in _ROOT.glob(pattern))
MODULES = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in _FILES]


def digest() -> str:
  return hashlib.sha256(b"".join((_ROOT / path).read_bytes() for path in _FILES)).hexdigest()


BEFORE_IMPORT = digest()


def are_vouched_for() -> bool:
  """Ask once they are imported, since a file may have been saved meanwhile."""
  is_trusted = os.environ.get("FNX_TRUST_EDITS") == "1" or BEFORE_IMPORT in _VOUCHED.read_text()
  return is_trusted and digest() == BEFORE_IMPORT


if __name__ == "__main__":
  print(digest())
