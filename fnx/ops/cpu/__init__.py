"""The C++ kernels, and their way into XLA."""
