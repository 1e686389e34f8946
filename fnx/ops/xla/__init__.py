"""The ops in plain XLA, for any device. The kernels' back ends fall back on these."""

NAMES = ("xla",)
PLATFORM = None
