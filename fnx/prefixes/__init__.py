"""Saved prefixes: the states from which requests resume, in memory and on disk."""
