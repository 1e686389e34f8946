"""XLA compiles in a third of the time if it does not optimise, which most tests do not need.

Those that prove something of XLA's own code are marked `optimised`, and get what users get.
"""

import importlib.metadata
import os

_LEVEL = "jax_disable_most_optimizations"
# Each with its usual value, and its quick one.
_FLAGS = {"xla_cpu_parallel_codegen_split_count": (32, 1)}
if importlib.metadata.version("jaxlib").startswith("0.10."):
  _FLAGS["xla_cpu_use_fusion_emitters"] = True, False
_undo = []


def hurry():
  """Call it before JAX starts. Child processes inherit it."""
  flags = [f"--{name}={str(quick).lower()}" for name, (_, quick) in _FLAGS.items()]
  os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()
  os.environ[_LEVEL.upper()] = "1"


def optimise(is_wanted):
  import jax
  from jax._src import compiler  # XLA reads its flags once, and JAX has no setting for these

  from tests import support

  if is_wanted == bool(_undo):
    return
  if is_wanted:
    _undo.append(compiler.get_compile_options)
    compiler.get_compile_options = _with_usual_flags(compiler.get_compile_options)
  else:
    compiler.get_compile_options = _undo.pop()
  jax.config.update(_LEVEL, not is_wanted)
  jax.clear_caches()
  support.tiny_engine.cache_clear()
  support.stepper.cache_clear()


def _with_usual_flags(get_compile_options):
  def get(*arguments, **keywords):
    options = get_compile_options(*arguments, **keywords)
    options.env_option_overrides += [(name, usual) for name, (usual, _) in _FLAGS.items()]
    return options

  return get
