"""Writes docs/api.md from the docstrings of the public names."""

import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs/api.md"
PACKAGES = (
  *("fnx", "fnx.engine", "fnx.model", "fnx.speculative", "fnx.weights", "fnx.ple", "fnx.ops"),
  *("fnx.train", "fnx.diagnostics", "fnx.reference", "fnx.memory"),
)
METHODS = {  # those that a script starts from
  "Engine": ("generate", "stream", "logprobs", "score", "batch", "encode", "use_params", "save"),
  "Adapter": ("new", "apply", "save"),
}
_HEAD = """\
# The Python API

These names are public, and later releases keep them working. Each has the first paragraph of its
docstring here, and `help(name)` gives the rest. `make docs` writes this page.
"""


def public(package: str) -> dict[str, Any]:
  """A name that `fnx` itself has is listed only there."""
  module = importlib.import_module(package)
  above = [] if package == "fnx" else public("fnx")
  return {name: getattr(module, name) for name in module.__all__ if name not in above}


def summary(thing: Any) -> str:
  """Empty without a docstring of its own, which a dataclass's made-up one is not."""
  if isinstance(thing, Mapping):
    return "Has " + ", ".join(f"`{key}`" for key in thing) + "."
  text = inspect.cleandoc(thing.__doc__ or "")
  if text.startswith(f"{getattr(thing, '__name__', '')}("):
    return ""
  return " ".join(text.partition("\n\n")[0].split())


def entry(name: str, thing: Any) -> str:
  """A function has its required arguments, and dots for the rest."""
  if inspect.isroutine(thing):
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    name += f"({', '.join(required + ['...'] * (len(required) < len(parameters)))})"
  methods = [f"  {entry(method, getattr(thing, method))}" for method in METHODS.get(name, ())]
  return f"- `{name}`: {summary(thing)}\n" + "".join(methods)


def page() -> str:
  sections = [_HEAD]
  for package in PACKAGES:
    lines = [entry(name, thing) for name, thing in public(package).items()]
    sections += [f"## {package}\n", "".join(lines)]
  return "\n".join(sections)


if __name__ == "__main__":
  PAGE.write_text(page(), "utf-8")
