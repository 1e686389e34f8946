"""Runs several experiments with the same flags, and prints the message that each exits with."""

import importlib
import json
import runpy
import sys

from absl import flags


def message_of(name):
  """Experiments give their flags the same names, so each takes its own away again."""
  before = set(flags.FLAGS)
  modules = set(sys.modules)
  try:
    runpy.run_module(f"experiments.{name}", run_name="__main__")
  except SystemExit as stop:
    return str(stop.code)
  finally:
    flags.FLAGS.unparse_flags()
    flags.FLAGS.remove_flag_values(set(flags.FLAGS) - before)
    for module in set(sys.modules) - modules:
      if module.startswith("experiments"):
        del sys.modules[module]


if __name__ == "__main__":
  for module in ("fnx.cli", "absl.app"):
    importlib.import_module(module)
  print(json.dumps({name: message_of(name) for name in json.loads(sys.argv.pop(1))}))
