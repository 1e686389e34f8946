"""A simulated GPU scratch pool, traces to replay on it, and size classes. Plain bookkeeping."""

# ruff: noqa: F401 (what is not in `__all__` is for fnx's other packages)
from fnx.memory.policies import Miss, Policy
from fnx.memory.pool import Block, Graph, OutOfMemory, Pool, StaleGraph
from fnx.memory.traces import Trace, prefill_trace

__all__ = ["Miss", "OutOfMemory", "Pool", "StaleGraph", "Trace", "prefill_trace"]
