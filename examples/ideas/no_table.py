"""Run without the n-gram table: rows of zeros add nothing to the streams."""

import jax.numpy as jnp

import fnx

parts = fnx.Parts(taps={"layers.*.ple.ple_embedding": jnp.zeros_like})
