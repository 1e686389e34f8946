"""A simulated GPU scratch pool, traces to replay on it, and size classes. Plain bookkeeping."""

from fnx.memory.policies import Miss, Policy
from fnx.memory.pool import Block, Graph, OutOfMemory, Pool, StaleGraph
from fnx.memory.traces import Trace, prefill_trace

__all__ = [
  "Block",
  "Graph",
  "Miss",
  "OutOfMemory",
  "Policy",
  "Pool",
  "StaleGraph",
  "Trace",
  "prefill_trace",
]
