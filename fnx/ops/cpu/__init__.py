"""The exact ops in C++, for x86-64 and AArch64."""

ISAS = ("amx", "avx512vnni", "avx512", "avxvnni", "avx2", "neon", "portable")  # the best first
NAMES = ("cpu", *(f"cpu-{isa}" for isa in ISAS))
PLATFORM = "cpu"
