"""Compiles the CPU kernels into the wheel. Without a compiler, the wheel goes without them."""

import importlib.util
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Kernels(BuildHookInterface):
  def initialize(self, version: str, build_data: dict[str, Any]) -> None:
    folder = Path(self.root, "fnx/kernels")
    build = _build_module(folder)
    library = folder / build.library_name()
    for stale in set(folder.glob("*.so")) - {library}:
      stale.unlink()
    try:
      if not library.exists():
        build.build(folder)
    except build.BuildError as error:
      self.app.display_warning(f"fnx will use XLA, since its CPU kernels did not build: {error}")
      return
    build_data["artifacts"].append(f"/{library.relative_to(self.root)}")
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    build_data.update(pure_python=False, tag=f"py3-none-{platform}")


def _build_module(folder: Path) -> Any:
  """Imported apart from fnx, whose dependencies are not installed yet."""
  spec: Any = importlib.util.spec_from_file_location("fnx_kernels", folder / "__init__.py")
  sys.modules[spec.name] = importlib.util.module_from_spec(spec)
  return importlib.import_module(f"{spec.name}.build")
