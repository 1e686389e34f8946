"""All native code, and its build. docs/kernels.md is the map.

The install loads this package on its own, so its imports are relative and reach nothing of fnx.
"""
