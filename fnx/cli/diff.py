"""Name the first layer and position where traces A and B part."""

import io
import sys
from pathlib import Path

import numpy as np
from absl import flags

from fnx.cli import outputs
from fnx.diagnostics import Comparison, compare_traces, read_trace
from fnx.errors import FnxError
from fnx.storage.staging import write_file

_NEAR_TIE, _FAULT = 2, 3  # exit statuses; 1 is bad input


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_float(
    "tolerance", 1e-4, "The error allowed; 0 asks for equality.", flag_values=values
  )
  flags.DEFINE_string("plot", None, "A .png file for the error by layer and position.", values)


def run(values: flags.FlagValues, *paths: str) -> None:
  if len(paths) != 2:
    raise FnxError("diff needs two traces: fnx diff A.safetensors B.safetensors")
  if values.plot and not values.plot.endswith(".png"):
    raise FnxError(f"--plot must name a .png file, not {values.plot}")
  plot = values.plot and outputs.checked_file(
    "--plot", values.plot, (("a trace", x) for x in paths)
  )
  comparison = compare_traces(*map(read_trace, paths), tolerance=values.tolerance)
  if plot:
    _plot(comparison, plot)

  print(f"Compared {len(comparison.compared)} tensors, and ignored {len(comparison.ignored)}.\n")
  print(f"{'layer':24}largest error")
  for layer, errors in comparison.errors.items():
    print(f"{layer:24}{errors.max():.1e}")
  if not (first := comparison.first):
    print(f"\nThe traces agree within {values.tolerance:g}.")
    return
  print(f"\nThey first part at position {first.position}, in {first.name}: {first.detail}.")
  print(
    "That is a near-tie: either choice is right, and what follows from it cannot be compared."
    if first.near_tie
    else "That is a fault in this module, or in what lies between it and the last one compared."
  )
  sys.exit(_NEAR_TIE if first.near_tie else _FAULT)


def _plot(comparison: Comparison, path: Path) -> None:
  from matplotlib.colors import LogNorm  # slow to import, and only this flag needs it
  from matplotlib.figure import Figure

  if not comparison.errors:
    raise FnxError("the traces share only ids, so there is no error to plot")
  layers = list(comparison.errors)
  figure = Figure(figsize=(8, 1.8 + 0.25 * len(layers)), dpi=120, layout="constrained")
  axes = figure.subplots()
  errors = np.clip(list(comparison.errors.values()), 1e-8, 1)
  image = axes.imshow(errors, norm=LogNorm(1e-8, 1), aspect="auto", interpolation="nearest")
  axes.set(yticks=range(len(layers)), yticklabels=layers, xlabel="position")
  axes.set_title("The traces agree")
  if first := comparison.first:
    axes.axvline(first.position - 0.5, color="red", linewidth=1)
    axes.set_title(f"First parting: {first.name.removeprefix('model.language_model.')}")
  figure.colorbar(image, label="largest error")
  drawn = io.BytesIO()
  figure.savefig(drawn, format="png")
  write_file(path, drawn.getvalue())
