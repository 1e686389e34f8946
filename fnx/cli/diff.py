"""Name where traces A and B part; or judge one file of another engine's log-probabilities."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
from absl import flags

from fnx.cli import findings, inputs, outputs
from fnx.diagnostics import Comparison, compare_traces, plots, read_samples, read_trace
from fnx.errors import FnxError
from fnx.storage.paths import user_path

_NEAR_TIE = 2  # an exit status
_OF_TRACES = ("tolerance", "plot", "json")


def define_flags(values: flags.FlagValues) -> None:
  findings.define_flags(values)
  meaning = "The error allowed between traces; 0 asks for equality."
  flags.DEFINE_float("tolerance", 1e-4, meaning, flag_values=values)


def run(values: flags.FlagValues, *paths: str) -> None:
  plot = outputs.plot(values, *paths)
  if len(paths) == 2:
    _diff_traces(values, paths, plot)
  elif len(paths) != 1 or user_path(paths[0]).suffix == ".safetensors":
    raise FnxError("diff needs two traces, or --model and one .jsonl file of log-probabilities")
  elif values["tolerance"].present:
    raise FnxError("--tolerance is for traces; log-probabilities are judged by --precision")
  else:
    samples = read_samples(paths[0])
    findings.judge(values, inputs.open_for_a_run(values, needs_head=False), samples, plot)


def _diff_traces(values: flags.FlagValues, paths: tuple[str, ...], plot: Path | None) -> None:
  if unused := [name for name in values if values[name].present and name not in _OF_TRACES]:
    raise FnxError(f"--{unused[0]} is for a file of log-probabilities, and two traces were given")
  comparison = compare_traces(*map(read_trace, paths), tolerance=values.tolerance)
  if plot:
    _plot(comparison, plot)
  first = comparison.first
  if values.json:
    print(json.dumps({"passed": not first, "first": first and dataclasses.asdict(first)}))
  else:
    _show(comparison, values.tolerance)
  if first:
    sys.exit(_NEAR_TIE if first.near_tie else findings.FAULT)


def _show(comparison: Comparison, tolerance: float) -> None:
  print(f"Compared {len(comparison.compared)} tensors, and ignored {len(comparison.ignored)}.\n")
  print(f"{'layer':24}largest error")
  for layer, errors in comparison.errors.items():
    print(f"{layer:24}{errors.max():.1e}")
  if not (first := comparison.first):
    print(f"\nThe traces agree within {tolerance:g}.")
    return
  print(f"\nThey first part at position {first.position}, in {first.name}: {first.detail}.")
  print(
    "That is a near-tie: either choice is right, and what follows from it cannot be compared."
    if first.near_tie
    else "That is a fault in this module, or in what lies between it and the last one compared."
  )


def _plot(comparison: Comparison, path: Path) -> None:
  if not comparison.errors:
    raise FnxError("the traces share only ids, so there is no error to plot")
  layers = list(comparison.errors)
  with plots.figure([path], size=(8, 1.8 + 0.25 * len(layers))) as (axes,):
    errors = np.clip(list(comparison.errors.values()), 1e-8, 1)
    scale = {"norm": "log", "vmin": 1e-8, "vmax": 1}
    image = axes.imshow(errors, aspect="auto", interpolation="nearest", **scale)
    axes.set(yticks=range(len(layers)), yticklabels=layers, xlabel="position, tokens")
    axes.set(ylabel="layer", title="The traces agree")
    if first := comparison.first:
      axes.axvline(first.position - 0.5, color="red", linewidth=1)
      axes.set_title(f"First parting: {first.name.removeprefix('model.language_model.')}")
    axes.figure.colorbar(image, label="largest relative error")
