"""What a back end is, and finding one by name. All but `plain()` keep the contract.

Every folder of this package is a back end. Its `__init__.py` gives the `NAMES` that ask for it, and
the JAX `PLATFORM` on which "auto" tries it, if any. Its `backend.py` has `find(name)`.
"""

import abc
import functools
import importlib
import logging
import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import jax
from jax import Array

from fnx.errors import FnxError, check_choice
from fnx.ops.host_calls import HostFunction


class Backend(abc.ABC):
  """The ops. Their entry points have checked the shapes, and say what each one computes.

  A back end is a static argument of programs, so equal ones must compare and hash alike.
  """

  is_exact: ClassVar[bool] = True

  @property
  @abc.abstractmethod
  def name(self) -> str: ...

  @property
  @abc.abstractmethod
  def build(self) -> str:
    """Changes with whatever can change a bit, fnx's Python and XLA aside."""

  @property
  def arithmetic(self) -> int | None:
    """The version of docs/arithmetic.md whose bits it gives, or None if it has bits of its own."""
    return None

  @property
  @abc.abstractmethod
  def is_remote(self) -> bool:
    """Whether it runs apart from the host, so that a loop on data has to wait for the host."""

  @abc.abstractmethod
  def exact_options(self) -> dict[str, Any]:
    """XLA's options without which the contract would not hold."""

  @abc.abstractmethod
  def speed_options(self, is_round: bool) -> dict[str, Any]:
    """Those that only save time or memory."""

  @abc.abstractmethod
  def host_function(self, function: functools.partial[Any]) -> HostFunction: ...

  def joined(self, function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of arrays, with its ops in fewer calls. It suits a step of few tokens."""
    return function

  def open_experts(self, files: Any) -> None:  # noqa: B027 (XLA needs nothing)
    """Prepares to read mapped experts, as tracing a product with them would."""

  @abc.abstractmethod
  def matmul(self, x: Array, weight: Any) -> Array:
    """Maps x [N, in] through a weight [out, in]. Here a weight is a `Resident`."""

  def biased_product(self, x: Array, weight: Any, bias: Array) -> Array:
    """Maps x [N, in] through a plain weight, and adds the bias."""
    return self.matmul(x, weight) + bias

  @abc.abstractmethod
  def expert_matmul(self, x: Array, ids: Array, stack: Any) -> Array:
    """Maps x [N, in] through the matrices ids [N, K] of a stack, giving [N * K, out]."""

  @abc.abstractmethod
  def mapped_matmul(self, x: Array, ids: Array, stack: Any, next_stack: Any) -> Array:
    """The same bits for a stack that stays in its files."""

  @abc.abstractmethod
  def transposed_matmul(self, gradients: Array, ids: Array | None, weight: Any) -> Array:
    """Maps the gradients of a dense or routed product back, row for row. It may have any bits."""

  @abc.abstractmethod
  def transposed_mapped_matmul(self, gradients: Array, ids: Array, stack: Any) -> Array: ...

  @abc.abstractmethod
  def decode(self, rows: Any) -> Array:
    """The float32 values of quantised rows [N, D]."""

  @abc.abstractmethod
  def map_tokens(self, fn: Callable[..., Any], *args: Any) -> Any:
    """Maps `fn` over the first axis of `args`."""

  @abc.abstractmethod
  def rms_norm(self, x: Array, offsets: Array, eps: float) -> Array:
    """x is [N, S, D], and offsets [S, D]."""

  @abc.abstractmethod
  def gated_mean(self, gates: Array, x: Array) -> Array:
    """Both are [N, S, D]."""

  @abc.abstractmethod
  def causal_conv(self, x: Array, window: Array, taps: Array, dilation: int) -> Any: ...

  @abc.abstractmethod
  def write_cache(self, cache: Array, slots: Array, values: Array) -> Array: ...

  @abc.abstractmethod
  def delta_rule(self, memory: Array, *tokens: Array) -> tuple[Array, Array]:
    """`tokens` are the queries, keys, values, log decays and betas."""

  @abc.abstractmethod
  def advance_memory(self, memory: Array, *writes: Array, start: Array, stop: Array) -> Array:
    """`writes` are the keys, deltas and log decays."""

  @abc.abstractmethod
  def select_blocks(
    self, queries: Array, pooled: Array, positions: Array, block: int, budget: int
  ) -> Array: ...

  @abc.abstractmethod
  def sparse_attention(
    self, queries: Array, keys: Array, values: Array, blocks: Array, positions: Array, block: int
  ) -> Array: ...

  @abc.abstractmethod
  def dense_attention(
    self, queries: Array, keys: Array, values: Array, count: Array, may_round: bool
  ) -> Array:
    """Maps arrays [H, N, D] to [N, H, D]."""

  @abc.abstractmethod
  def draw(self, draws: Any, with_probabilities: bool) -> tuple[Array, Array, Array | None]:
    """From `sampling.Draws` to the fields of `sampling.Drawn`."""

  @abc.abstractmethod
  def log_probabilities(self, logits: Array, ids: Array) -> Array:
    """Of ids [N, K] under logits [N, V]."""


Choice = str | Backend

_FOLDERS = [
  importlib.import_module(f"{__package__}.{module.name}")
  for module in pkgutil.iter_modules([str(Path(__file__).parent)])
  if module.ispkg
]
_FOLDER_OF = {name: folder.__name__ for folder in _FOLDERS for name in folder.NAMES}
BACKENDS = ("auto", *sorted(_FOLDER_OF, key=lambda name: name != "xla"))


def resolve_backend(name: str = "auto") -> str:
  """The full name of what would run. A back end that was asked for by name runs or raises.

  "auto" is $FNX_BACKEND, or else the kernels for JAX's device if they work, or else "xla".
  """
  return find_backend(name).name


def find_backend(choice: Choice, exact: bool = True) -> Backend:
  if not exact:
    return plain()
  if isinstance(choice, Backend):
    return choice
  name = requested(choice)
  return _best() if name == "auto" else _named(name)


def plain() -> Backend:
  """What `exact=False` runs, and what every op takes its derivative from."""
  return importlib.import_module(f"{__package__}.xla.plain").Plain()


def requested(choice: str) -> str:
  name = (os.environ.get("FNX_BACKEND") or choice) if choice == "auto" else choice
  check_choice("the back end", name, BACKENDS)
  return name


@functools.cache
def compiler_options(backend: Backend, is_round: bool) -> dict[str, Any]:
  """XLA's options come and go. One that it refuses is left out only if no bit depends on it."""
  needed = backend.exact_options()
  if refused := [name for name in needed if not _is_accepted(name, needed[name])]:
    raise FnxError(f"this XLA refuses {', '.join(refused)}, which exact results need")
  wished = backend.speed_options(is_round).items()
  return needed | {name: value for name, value in wished if _is_accepted(name, value)}


@functools.cache
def _is_accepted(option: str, value: Any) -> bool:
  try:
    jax.jit(lambda: None).lower().compile({option: value})
  except jax.errors.JaxRuntimeError:
    return False
  return True


def require_platform(name: str, platform: str) -> None:
  if jax.default_backend() != platform:
    raise FnxError(
      f"the back end {name} runs on a {platform.upper()}, but JAX runs on {jax.default_backend()}"
    )


def _named(name: str) -> Backend:
  return importlib.import_module(f"{_FOLDER_OF[name]}.backend").find(name)


@functools.cache
def _best() -> Backend:
  for folder in _FOLDERS:
    if jax.default_backend() == folder.PLATFORM:
      try:
        return _named(folder.NAMES[0])
      except FnxError as error:
        logging.getLogger("fnx").warning(
          "Using XLA, which is many times slower and has bits of its own: %s.", error
        )
  return _named("xla")
