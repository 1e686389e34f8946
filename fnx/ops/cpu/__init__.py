"""The exact ops in C++, for x86-64 and AArch64."""

ISAS = ("avx512vnni", "avx512", "avxvnni", "avx2", "neon", "portable")  # the best first
AMX = "amx"  # its vision tower has bits of its own, so it runs only if it is asked for by name
NAMES = ("cpu", *(f"cpu-{isa}" for isa in (AMX, *ISAS)))
PLATFORM = "cpu"
