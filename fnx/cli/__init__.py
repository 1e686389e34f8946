"""The `fnx` command."""

from fnx.cli.app import main

__all__ = ["main"]
