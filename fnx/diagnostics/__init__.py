"""Comparing two models, checking the contract, and checking another engine against this one.

`fnx.diagnostics.harness` times any two functions as A B B A.
"""

# ruff: noqa: F401 (what is not in `__all__` is for fnx's other packages)
from fnx.diagnostics.bits import check_bits
from fnx.diagnostics.comparing import compare, save_baseline
from fnx.diagnostics.contract import Outcome, check_contract, check_reference
from fnx.diagnostics.divergence import Comparison, Divergence, compare_traces
from fnx.diagnostics.record import record_trace
from fnx.diagnostics.report import Report
from fnx.diagnostics.samples import Sample, read_samples, write_samples
from fnx.diagnostics.traces import read_trace, write_trace
from fnx.diagnostics.verdicts import Finding, check_logprobs

__all__ = [
  "Finding",
  "Report",
  "Sample",
  "check_bits",
  "check_logprobs",
  "compare",
  "record_trace",
  "save_baseline",
]
