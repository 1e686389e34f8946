"""Tools for people who port this model: the contract as a check, traces, and their comparison."""

from fnx.diagnostics.contract import Outcome, check_contract, check_reference
from fnx.diagnostics.divergence import Comparison, Divergence, compare_traces
from fnx.diagnostics.record import record_trace
from fnx.diagnostics.traces import read_trace, write_trace

__all__ = [
  "Comparison",
  "Divergence",
  "Outcome",
  "check_contract",
  "check_reference",
  "compare_traces",
  "read_trace",
  "record_trace",
  "write_trace",
]
