"""The engines that `experiments.speed` times. Each lives in a process of its own."""

import concurrent.futures
import ctypes
import functools
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

import fnx
from fnx.model import Params, commit, forward, initial_state
from fnx.ple import HostGather
from fnx.storage import gguf_blocks, gguf_files
from fnx.weights.tree import nbytes

WINDOW = 4
BATCH = 8

Seconds = dict[str, float]  # "prefill" is a whole prompt's; the others are one step's


def timed(run: Callable[[], Any]) -> float:
  began = time.perf_counter()
  run()
  return time.perf_counter() - began


def bandwidth(threads: int) -> float:
  """Bytes a second that a plain reduction reads from the device's memory."""
  if jax.default_backend() != "cpu":
    array = jax.numpy.ones(2**28)
    total = jax.jit(jax.numpy.sum)
    return array.nbytes / min(timed(lambda: total(array).block_until_ready()) for _ in range(9))
  parts = [np.ones(2**30 // threads, np.uint8) for _ in range(threads)]
  with concurrent.futures.ThreadPoolExecutor(threads) as pool:
    return 2**30 / min(timed(lambda: list(pool.map(np.max, parts))) for _ in range(5))


def bytes_per_step(config: fnx.Config, params: Params, tokens: int = 1) -> float:
  """Of the weights that a step reads, if its tokens choose their experts at random."""
  chosen = 1 - (1 - config.num_experts_per_tok / config.num_experts) ** tokens
  total = 0.0
  for keys, leaf in traverse_util.flatten_dict(params).items():
    share = chosen if "experts" in keys else 1
    if keys[0] not in ("mtp", "embed_tokens"):
      total += share * nbytes(leaf)
  return total


class Runner:
  """A subclass feeds tokens [B, T] and waits for the logits."""

  compile_s = 0.0
  generator = np.random.default_rng(0)

  def reset(self, batch: int) -> None:
    raise NotImplementedError

  def feed(self, tokens: np.ndarray, last_only: bool) -> None:
    raise NotImplementedError

  def basics(self, prompt: np.ndarray, steps: int) -> Seconds:
    """Prefill and decode, which are all that count towards the peak memory."""
    self.reset(1)
    prefill = timed(lambda: self.feed(prompt[None], True))
    return {"prefill": prefill, "decode": self._step(prompt, 1, 1, steps)}

  def extras(self, prompt: np.ndarray, steps: int) -> Seconds:
    self.reset(1)
    pairs = [
      (self._step(prompt, 1, 1, 2), self._step(prompt, 1, WINDOW, 2)) for _ in range(steps // 2)
    ]
    step, verify = map(statistics.median, zip(*pairs, strict=True))
    self.reset(BATCH)
    return {"step": step, "verify": verify, "batch": self._step(prompt, BATCH, 1, steps // 2)}

  def _step(self, prompt: np.ndarray, batch: int, width: int, count: int) -> float:
    tokens = self.generator.choice(prompt, (count, batch, width))
    return statistics.median(timed(functools.partial(self.feed, one, False)) for one in tokens)


class Steps(Runner):
  """fnx's `forward` and `commit` under one `jit`, with the state donated."""

  def __init__(
    self, path: Path, exact: bool = True, backend: str = "auto", drafts: bool = False
  ) -> None:
    # The peers load no draft head either.
    self.engine = fnx.load(
      path, dtype="bfloat16", backend=backend, draft_head=None if drafts else False
    )
    self.model = model = self.engine.model.clone(exact=exact)
    gather = HostGather(self.engine.weights.table)

    @functools.partial(jax.jit, static_argnums=3, donate_argnums=1)
    def step(params: Any, state: Any, tokens: jax.Array, last_only: bool) -> Any:
      logits, trail = forward(model, params, state, tokens, gather, last_only=last_only)
      return commit(state, trail, tokens.shape[1]), logits

    self.step = step

  def reset(self, batch: int) -> None:
    self.state = initial_state(self.model, batch, 1024)

  def feed(self, tokens: np.ndarray, last_only: bool) -> None:
    outputs = self.step(self.engine.weights.params, self.state, tokens, last_only)
    self.state, _ = jax.block_until_ready(outputs)


class Inexact(Steps):
  """Its steps take seconds, so it runs few."""

  def __init__(self, path: Path) -> None:
    super().__init__(path, exact=False)

  def basics(self, prompt: np.ndarray, steps: int) -> Seconds:
    return super().basics(prompt, 2)

  def extras(self, prompt: np.ndarray, steps: int) -> Seconds:
    return {}


class Fnx(Steps):
  """Prefill and decode are the engine's own, by the clock: sampling and Python are included."""

  def basics(self, prompt: np.ndarray, steps: int) -> Seconds:
    return dict(zip(("prefill", "decode"), self.generate(prompt, steps, 0), strict=True))

  def generate(self, tokens: np.ndarray, count: int, depth: int) -> tuple[float, float]:
    times = [time.perf_counter()]

    def note(_: list[int]) -> None:
      times.append(time.perf_counter())

    result = self.engine.generate(tokens, count + 1, depth, 0.0, stop_tokens=[], on_tokens=note)
    self.compile_s += result.compile_s
    first, *later = (b - a for a, b in itertools.pairwise(times))
    return first, statistics.fmean(later)  # the rounds of one call arrive together


class Drafts(Fnx):
  """Whole rounds: three drafts, their verification and the commit."""

  def __init__(self, path: Path) -> None:
    super().__init__(path, drafts=True)

  def basics(self, prompt: np.ndarray, steps: int) -> Seconds:
    return {"round": self.generate(prompt[:16], steps + WINDOW, WINDOW - 1)[1]}

  def extras(self, prompt: np.ndarray, steps: int) -> Seconds:
    return {}


class Transformers(Runner):
  def __init__(self, path: Path, threads: int) -> None:
    import torch
    from transformers import Qwen4ExpForConditionalGeneration

    torch.set_num_threads(threads)
    self.device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    model = Qwen4ExpForConditionalGeneration.from_pretrained(path, dtype=torch.bfloat16)
    self.model = model.eval().to(self.device)

  def reset(self, batch: int) -> None:
    self.cache = None

  def feed(self, tokens: np.ndarray, last_only: bool) -> None:
    import torch

    with torch.inference_mode():
      ids = torch.tensor(tokens, device=self.device)
      out = self.model(ids, cache=self.cache, use_cache=True, logits_to_keep=int(last_only))
      self.cache = out.cache
      _ = out.logits.cpu()


class LlamaCpp(Runner):
  def __init__(self, path: Path, threads: int, repacks: bool = True) -> None:
    """Repacking copies the weights into memory, so it must be off for a file that is larger."""
    self.api = llama_api()
    self.threads = threads
    self.context = None
    self.rows = 0
    params = self.api.llama_model_default_params()
    params.use_extra_bufts = repacks
    self.model = self.api.llama_model_load_from_file(bytes(path), params)
    if not self.model:
      raise fnx.FnxError(f"this llama.cpp cannot load {path.name}; it must know qwen4exp")
    self.batch = self.api.llama_batch_init(1024, 0, 1)

  def reset(self, batch: int) -> None:
    if self.context:
      self.api.llama_free(self.context)
    params = self.api.llama_context_default_params()
    params.n_ctx = 1024 * batch
    params.n_seq_max = batch
    params.n_threads = params.n_threads_batch = self.threads
    self.context = self.api.llama_init_from_model(self.model, params)
    self.length = 0

  def feed(self, tokens: np.ndarray, last_only: bool) -> None:
    batch = self.batch
    for i, ((row, offset), token) in enumerate(np.ndenumerate(tokens)):
      batch.token[i] = token
      batch.pos[i] = self.length + offset
      batch.n_seq_id[i] = 1
      batch.seq_id[i][0] = row
      batch.logits[i] = not last_only or i + 1 == tokens.size
    batch.n_tokens = tokens.size
    self.length = self.length + tokens.shape[1]
    if status := self.api.llama_decode(self.context, batch):
      raise fnx.FnxError(f"llama_decode failed with status {status}")
    self.api.llama_synchronize(self.context)


@functools.cache
def llama_api() -> Any:
  import llama_cpp

  logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
  llama_cpp.llama_backend_init()
  return llama_cpp


class _TypeOverride(ctypes.Structure):
  _fields_ = (("pattern", ctypes.c_char_p), ("type", ctypes.c_int))


def quantise_with_llama_cpp(source: Path, target: Path, kind: str, types: dict[str, str]) -> None:
  """`types` overrides `kind` for the tensors whose names match a regular expression."""
  api = llama_api()
  params = api.llama_model_quantize_default_params()
  params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
  listed = [_TypeOverride(name.encode(), gguf_blocks.NUMBERS[x]) for name, x in types.items()]
  overrides = (_TypeOverride * (len(listed) + 1))(*listed)  # a null pattern ends the list
  params.tt_overrides = ctypes.cast(overrides, type(params.tt_overrides))
  if any(type_.startswith(("IQ1", "IQ2", "IQ3")) for type_ in types.values()):
    params.imatrix = _even_importance(source)
  if api.llama_model_quantize(bytes(source), bytes(target), params):
    raise fnx.FnxError(f"llama.cpp could not quantise {source}")


def _even_importance(source: Path) -> Any:
  """llama.cpp writes the smallest types only if it is told how much each column matters."""
  entry = llama_api().llama_model_imatrix_data
  entries = []
  for name, blocks in gguf_files.open_file(source).tensors.items():
    size = math.prod(blocks.shape[:-2]) * blocks.shape[-1]
    entries.append(entry(name.encode(), (ctypes.c_float * size)(*[1.0] * size), size))
  return (entry * (len(entries) + 1))(*entries)  # a null name ends the list
