"""Saved prefixes: the states from which requests resume, and their files."""
