"""The device on which JAX puts what names none."""

from typing import Any

import jax


def default_device() -> Any:
  chosen = jax.config.values["jax_default_device"]  # a device, a platform or None
  return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
