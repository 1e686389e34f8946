"""What NVIDIA's driver says of itself and of its cards. It can be asked before JAX starts."""

import ctypes

_INTEGRATED = 18  # of `CUdevice_attribute`


def driver_version() -> int:
  """The newest CUDA that it runs, such as 13000, or 0 without a driver."""
  version = ctypes.c_int()
  if driver := _driver():
    driver.cuDriverGetVersion(ctypes.byref(version))
  return version.value


def has_unified_memory() -> bool:
  """Whether the first card's memory is the host's own, as on a GB10."""
  is_integrated = ctypes.c_int()
  if (driver := _driver()) and not driver.cuInit(0):
    driver.cuDeviceGetAttribute(ctypes.byref(is_integrated), _INTEGRATED, 0)
  return bool(is_integrated.value)


def _driver() -> ctypes.CDLL | None:
  try:
    return ctypes.CDLL("libcuda.so.1")
  except OSError:
    return None
