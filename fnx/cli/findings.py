"""Judging another engine's log-probabilities, which `diff` and `conform` share."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags

from fnx.cli import inputs
from fnx.diagnostics import Finding, Sample, check_logprobs, plots
from fnx.diagnostics.rounding import PRECISIONS, TWINS
from fnx.diagnostics.verdicts import check_samples
from fnx.errors import FnxError
from fnx.weights import Checkpoint

FAULT = 3  # an exit status; 1 is bad input
_SMALLEST_SHOWN = 1e-3
_LARGEST_SHOWN = 1e3


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_engine_flags(values)
  values.set_default("dtype", "float32")
  values["dtype"].help = "Of fnx's own run."
  meaning = "The coarsest that the other engine computes in."
  flags.DEFINE_enum("precision", "bfloat16", PRECISIONS, meaning, values)
  flags.DEFINE_bool("json", False, "Print one JSON object in place of the table.", values)
  flags.DEFINE_string("plot", None, "A .png or .pdf file for the errors.", values)


def judge(
  values: flags.FlagValues, checkpoint: Checkpoint, samples: Sequence[Sample], plot: Path | None
) -> None:
  check_samples(checkpoint.config, samples)
  longest = max(len(sample.tokens) for sample in samples)
  engine = inputs.load_engine(values, checkpoint, longest, batch=1 + TWINS)
  findings = check_logprobs(engine, samples, precision=values.precision)
  if plot:
    _plot(findings, checkpoint.config.indexer_budget, plot)
  failed = [each.probe for each in findings if each.passed is False]
  is_judged = any(each.passed is not None for each in findings)
  if values.json:
    listed = [{"probe": x.probe, "passed": x.passed, "detail": x.detail} for x in findings]
    print(json.dumps({"passed": is_judged and not failed, "probes": listed}))
  else:
    print(*findings, sep="\n")
    if is_judged:
      said = f"Failed: {'; '.join(failed)}." if failed else "Nothing differs by more than rounding."
      print(f"\n{said} The noise was that of {values.precision}.")
  if failed:
    sys.exit(FAULT)
  if not is_judged:
    raise FnxError("there are too few positions for a verdict")


def _plot(findings: Sequence[Finding], budget: int, path: Path) -> None:
  with plots.figure([path], size=(8, 4.2)) as (axes,):
    for each in findings:
      shares = np.clip(each.errors / each.allowed, _SMALLEST_SHOWN, _LARGEST_SHOWN)
      label = each.probe.replace("$", r"\$") + " (failed)" * (each.passed is False)
      axes.plot(each.positions + 1, shares, ".", markersize=4, alpha=0.6, label=label)
    axes.axhline(1, color="black", linewidth=1, label="outliers lie above")
    if max(each.positions.max(initial=0) for each in findings) > budget:
      axes.axvline(budget, color="grey", linewidth=1, linestyle="--", label="selection budget")
    axes.set(xscale="log", yscale="log", title="Errors of the log-probabilities")
    axes.set(xlabel="context, tokens", ylabel="error, over what rounding allows")
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
