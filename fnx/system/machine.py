"""The processor, and the memory and cores that this process may use within its container."""

import contextlib
import functools
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc/self")


def memory_bytes() -> int:
  limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
  for group in _cgroups("memory"):
    limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
  return min(limits)


def cores() -> int:
  """A quota of 1.5 cores counts as 1, since threads that wait for each other stall at a quota."""
  allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
  limits = [len(allowed) if allowed else os.cpu_count() or 1]
  for group in _cgroups("cpu"):
    first_version = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
    if len(share := _numbers(group / "cpu.max") or first_version) == 2:
      quota, period = share
      limits.append(max(math.floor(quota / period), 1))
  return min(limits)


@functools.cache
def processor() -> str:
  """Equal wherever the same machine code runs. Machines of several kinds may share a home."""
  first = _text(Path("/proc/cpuinfo")).partition("\n\n")[0]
  lines = re.findall(r"^(?:model name|flags|CPU part|Features)\b.*", first, re.MULTILINE)
  return " ".join(lines) or platform.node()


def _numbers(path: Path) -> list[int]:
  """No limit is written as "max" or as -1."""
  return [int(word) for word in _text(path).split() if word.isdecimal()]


def _cgroups(controller: str) -> Iterator[Path]:
  """The folders of this process's cgroups and of all above them, in both versions."""
  own = {}
  for line in _text(_PROC / "cgroup").splitlines():
    _, controllers, path = line.split(":", 2)
    own.update(dict.fromkeys(controllers.split(","), Path(path)))
  for fields in map(str.split, _text(_PROC / "mountinfo").splitlines()):
    root, mount_point = map(Path, fields[3:5])
    if fields[-3] == "cgroup2":
      group = own.get("")
    elif fields[-3] == "cgroup" and controller in fields[-1].split(","):
      group = own.get(controller)
    else:
      continue
    inside = group.relative_to(root) if group and group.is_relative_to(root) else Path()
    yield from (mount_point / level for level in (inside, *inside.parents))


def _text(path: Path) -> str:
  with contextlib.suppress(OSError):  # each system has only some of these files
    return os.fsdecode(path.read_bytes())
  return ""
