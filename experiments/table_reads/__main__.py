"""The command of this experiment."""

from absl import flags

from experiments.support import disk, report
from experiments.table_reads import gather, layout, prefetch

_PARTS = {"gather": gather, "layout": layout, "prefetch": prefetch}
_CHOSEN = flags.DEFINE_multi_enum("part", list(_PARTS), list(_PARTS), "Those to run.")


def main() -> None:
  tables: report.Tables = {}
  with disk.tables(*layout.PACKED) as files:
    config = files.config
    for part in _CHOSEN.value:
      files.config = config  # since a part may pick another model
      tables |= _PARTS[part].measure(files)
    report.publish(tables, **files.facts())


if __name__ == "__main__":
  report.run(main)
