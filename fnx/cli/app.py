"""Picks a command, parses its flags, and turns bad input into one line on standard error."""

import os
import signal
import sys
from collections.abc import Sequence

from absl import flags

from fnx.cli import (
  chat,
  check,
  compare,
  conform,
  convert,
  demo,
  diff,
  draft_vocab,
  generate,
  hotness,
  init,
  inspect,
  pack,
  plan,
  rows,
  score,
  serve,
  trace,
  train,
)
from fnx.errors import FnxError
from fnx.storage.staging import NO_ROOM
from fnx.weights.residence import claim_most_of_a_gpu

_COMMANDS = {
  "generate": generate,
  "chat": chat,
  "serve": serve,
  "score": score,
  "train": train,
  "demo": demo,
  "compare": compare,
  "check": check,
  "trace": trace,
  "diff": diff,
  "conform": conform,
  "init": init,
  "inspect": inspect,
  "convert": convert,
  "plan": plan,
  "draft-vocab": draft_vocab,
  "table pack": pack,
  "table hotness": hotness,
  "table rows": rows,
}
_HELP = ("help", "--help", "-h")


def main(argv: Sequence[str] | None = None) -> None:
  if argv is None:
    argv = sys.argv[1:]
    # The engine would hold Ctrl-C back until its step ends.
    # Every file that fnx writes survives a kill.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    claim_most_of_a_gpu()
  try:
    _dispatch(list(argv))
    sys.stdout.flush()
  except BrokenPipeError:  # the reader, such as `head`, has seen enough
    _discard_output()
    sys.exit(141)
  except (FnxError, flags.Error, OSError) as error:
    message = " ".join(str(error).splitlines())
    # Whatever else fnx writes has its name in the error.
    if isinstance(error, OSError) and error.errno in NO_ROOM and not error.filename:
      message = f"could not write the standard output: {error.strerror}"
      _discard_output()
    print(f"fnx: {message}", file=sys.stderr)
    sys.exit(1)


def _discard_output() -> None:
  """Or Python would try again as it exits."""
  os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(argv: list[str]) -> None:
  if " ".join(argv[:2]) in _COMMANDS:
    argv = [" ".join(argv[:2]), *argv[2:]]
  if set(argv) <= {"table", *_HELP} or argv[0] in _HELP:
    print("usage: fnx COMMAND [--help] [flags]\n")
    for name, module in _COMMANDS.items():
      print(f"  {name:15}{module.__doc__}")
    return
  if argv[0] not in _COMMANDS:
    name = " ".join(argv[:2]) if argv[0] == "table" else argv[0]
    raise FnxError(f"unknown command {name!r}; choose from {', '.join(_COMMANDS)}")

  # A registry of its own, so that fnx's flags never collide with a researcher's.
  command = _COMMANDS[argv[0]]
  values = flags.FlagValues()
  command.define_flags(values)
  values.set_gnu_getopt()
  flags.DEFINE_bool("help", False, "Show these flags.", values, short_name="h")
  stray = values(argv)[1:]
  if values.help:
    print(f"fnx {argv[0]}: {command.__doc__}\n")
    for name in sorted(set(values) - {"h", "help"}):
      default = "" if values[name].default is None else f" (default: {values[name].default})"
      print(f"  --{name:18}{values[name].help}{default}")
  elif stray and command is not diff:
    raise FnxError(f"unexpected argument {stray[0]!r}; flags look like --name=value")
  else:
    command.run(values, *stray)
