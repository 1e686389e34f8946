"""Folders of safetensors files, and the quantised modules that each tool writes into them."""
