"""MLX's modes that store 4-bit or 8-bit floats, with a one-byte scale for each group."""

from fnx.storage.forms import Format

# Each with its scales' dtype, which files label as plain bytes.
MODES = {
  "mxfp4": (Format(4, 32, "fp4"), "float8_e8m0fnu"),
  "mxfp8": (Format(8, 32, "fp8"), "float8_e8m0fnu"),
  "nvfp4": (Format(4, 16, "fp4"), "float8_e4m3fn"),
}


def mode_of(columns: int, words: int, groups: int) -> str | None:
  """From the 32-bit words and the scales in a row. No two modes have the same counts."""
  for mode, (format_, _) in MODES.items():
    if (words * 32, groups * format_.group) == (columns * format_.bits, columns):
      return mode
  return None
