"""Compiling a function once: for all of a process's engines, and on disk for later processes.

`program.py` builds one, `names.py` says when two are equal, and `store.py` keeps them.
"""
