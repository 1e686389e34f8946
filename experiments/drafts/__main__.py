"""The command of this experiment."""

from absl import flags

from experiments.drafts import depth, work
from experiments.support import report

_PARTS = ["depth", "fresh", "batch", "edit", "deep"]
_CHOSEN = flags.DEFINE_multi_enum("part", _PARTS, _PARTS, "Those to run.")


def main() -> None:
  tables = depth.measure() if "depth" in _CHOSEN.value else {}
  if kinds := [part for part in _CHOSEN.value if part != "depth"]:
    tables |= work.measure(kinds)
  report.publish(tables)


if __name__ == "__main__":
  report.run(main)
