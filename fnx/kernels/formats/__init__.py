"""The formats of weights: each one's layout for the kernels, and one table of ids and sizes."""
