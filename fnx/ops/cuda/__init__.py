"""The exact ops in CUDA C++, for sm_80 and later, and the same source emulated on the CPU."""

NAMES = ("cuda", "cuda-emulated")
PLATFORM = "gpu"
