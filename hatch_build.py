"""Compiles the CPU kernels into the wheel. Without a compiler, the wheel goes without them."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Kernels(BuildHookInterface):
  def initialize(self, version: str, build_data: dict[str, Any]) -> None:
    folder = Path(self.root, "fnx/ops/cpu")
    script = runpy.run_path(str(folder / "build.py"))
    library = folder / script["library_name"]()
    for stale in set(folder.glob("kernels-*.so")) - {library}:
      stale.unlink()
    try:
      if not library.exists():
        script["build"](folder)
    except script["BuildError"] as error:
      self.app.display_warning(f"fnx will use XLA, since its CPU kernels did not build: {error}")
      return
    build_data["artifacts"].append(f"/{library.relative_to(self.root)}")
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    build_data.update(pure_python=False, tag=f"py3-none-{platform}")
