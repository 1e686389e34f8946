"""Bytes on disk, for the weights and the table alike. Nothing here is public."""
