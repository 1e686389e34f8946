"""Checks at the edge, so that the code behind it can trust its types."""
