"""Compiling a function once: for all of a process's engines, and on disk for later processes.

`program.py` builds one, `names.py` says when two are equal, and `store.py` keeps them.
"""

from fnx.programs.program import Program, eval_shape, jit

__all__ = ["Program", "eval_shape", "jit"]
