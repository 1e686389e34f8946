"""From a checkpoint's name to an engine, by way of a plan of its memory."""

import functools
from typing import Any

from jax.sharding import Mesh

from fnx.engine.engine import Engine
from fnx.engine.planning import plan
from fnx.errors import FnxError
from fnx.memory.size_classes import PREFIX_GRID
from fnx.model import Parts
from fnx.ops import resolve_backend
from fnx.ple import TableOptions
from fnx.storage.paths import UserPath
from fnx.system import forks
from fnx.validation.arguments import checked
from fnx.weights import Checkpoint
from fnx.weights.sharding import make_mesh

_USUAL_CONTEXT = 32_768


@checked
def load(
  path_or_hub_id: UserPath | Checkpoint | None = None,
  *,
  prefix_budget: int = 0,
  prefix_grid: int = PREFIX_GRID,
  table_options: TableOptions | None = None,
  backend: str = "auto",
  mesh: int | Mesh | None = None,
  context: int = 1,
  device_bytes: int | None = None,
  weights: str = "auto",
  expert_cache_bytes: int | None = None,
  parts: Parts | None = None,
  **options: Any,
) -> Engine:
  """Opens a folder, a GGUF file, a Hugging Face id, or with no argument the bundled model.

  `fnx.weights.Checkpoint` explains the `options`, such as `dtype`. A model that cannot fit with
  `context` tokens is refused before it is loaded; `device_bytes` overrides the device's size.
  `weights` says whether routed experts are "resident" or "mapped", which leaves them with the
  host. "auto" maps them if the run would not fit otherwise. It changes no bit. A card caches
  `expert_cache_bytes` of them: by default, what `context` or 32,768 tokens leave free.
  `parts` replace pieces of the model.
  """
  forks.check_jax_runs()
  given = path_or_hub_id
  if isinstance(given, Checkpoint) and options:
    raise FnxError(f"give {min(options)} to the Checkpoint, which is open already")
  checkpoint = given if isinstance(given, Checkpoint) else Checkpoint(given, **options)
  devices = make_mesh(mesh)
  backend = resolve_backend(backend)
  plan_for = functools.partial(
    plan,
    checkpoint,
    mesh=devices.size if devices else 1,
    device_bytes=device_bytes,
    table_options=table_options,
    backend=backend,
    expert_cache_bytes=expert_cache_bytes,
    parts=parts,
  )
  planned = plan_for(context, weights=weights)
  planned.check()
  # The plan may be for one token, so a card plans for more, and on the CPU loading keeps a margin.
  if planned.host is not None:
    longer = max(context, min(_USUAL_CONTEXT, checkpoint.config.context_limit))
    roomy = plan_for(longer, weights=weights)
    weights = "mapped" if (roomy if roomy.fits else planned).mapped else "resident"
    expert_cache_bytes = roomy.expert_cache
  elif planned.mapped or device_bytes:
    weights = "mapped" if planned.mapped else "resident"
  loaded = checkpoint.load(
    mesh=devices,
    table_options=table_options,
    weights=weights,
    expert_cache_bytes=expert_cache_bytes,
  )
  return Engine(
    loaded, prefix_budget=prefix_budget, prefix_grid=prefix_grid, backend=backend, parts=parts
  )
