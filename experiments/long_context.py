"""What does a long context cost in time, memory and compilations?"""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import statistics
import time
from typing import Any

import jax
import numpy as np
from absl import flags

import fnx
from experiments import report
from fnx.config import Rope
from fnx.diagnostics import harness
from fnx.model import commit, forward, initial_state
from fnx.ple import HostGather
from fnx.train import held_out_documents, standard_library
from fnx.weights import PRESETS, random_weights, read

_PARTS = flags.DEFINE_list("parts", "plain,yarn,decode", "Which of the three to run.")
_CHUNK = 256


def prefills(lengths: list[int], yarn: bool) -> list[dict[str, Any]]:
  """One conversation that doubles with each turn. It runs alone, to own its peak memory."""
  weights = read()
  if yarn:
    rope: Rope = dataclasses.replace(weights.config.rope_parameters, rope_type="yarn", factor=2.0)
    weights = dataclasses.replace(
      weights, config=dataclasses.replace(weights.config, rope_parameters=rope)
    )
  engine = fnx.Engine(weights, prefix_budget=2**29, prefix_grid=2**30)
  text = np.concatenate([engine.encode(text) for text in held_out_documents(*standard_library())])
  tokens = np.resize(text, lengths[-1])
  results = []
  for length in lengths:
    result = engine.generate(tokens[:length], 1, 0, chunk=_CHUNK)
    results.append(
      {
        "rope": "yarn x2" if yarn else "plain",
        "tokens": length,
        "prefilled": result.prefilled_tokens,
        "ms_per_token": 1e3 * result.prefill_s / result.prefilled_tokens,
        "peak_gib": report.peak_memory() / 2**30,
        "compilations": engine.compilations,
      }
    )
  return results


def decode_steps(preset: str, lengths: tuple[int, ...]) -> list[dict[str, Any]]:
  """The caches hold random values, so that every token selects blocks from all over them."""
  weights = random_weights(PRESETS[preset])
  generator = np.random.default_rng(0)
  model = fnx.Engine(weights).model
  gather = HostGather(weights.table)

  @functools.partial(jax.jit, donate_argnums=1)
  def step(params: Any, state: Any, token: jax.Array) -> Any:
    logits, trail = forward(model, params, state, token, gather)
    return commit(state, trail, 1), logits

  def filled(x: jax.Array) -> Any:
    values = generator.standard_normal(x.shape, np.float32)
    return values.astype(weights.dtype).view(np.uint16) if x.dtype == np.uint16 else x

  def arm(length: int) -> harness.Arm:
    state = jax.tree.map(filled, initial_state(model, 1, 2 * length))
    state = jax.device_put(state.replace(length=np.array([length], np.int32)))

    def run(number: int) -> dict[str, float]:
      nonlocal state
      seconds = []
      for token in np.random.default_rng(number).integers(model.config.vocab_size, size=(5, 1, 1)):
        began = time.perf_counter()
        state, logits = jax.block_until_ready(step(weights.params, state, token))
        seconds.append(time.perf_counter() - began)
        assert np.isfinite(np.asarray(logits)).all()
      return {"seconds": statistics.median(seconds)}

    return run

  trials = harness.alternate({str(length): arm(length) for length in lengths}, 6, "decoding")
  base = trials[str(lengths[0])]
  return [
    {
      "model": preset,
      "context": int(length),
      "ms_per_step": 1e3 * trial.median("seconds"),
      "ratio": trial.median("seconds") / base.median("seconds"),
      "verdict": trial.against(base),
    }
    for length, trial in trials.items()
  ]


def main() -> None:
  quick = report.QUICK.value
  parts = _PARTS.value
  if not parts or set(parts) - {"plain", "yarn", "decode"}:
    raise fnx.FnxError("--parts takes some of plain, yarn and decode")
  plans = {
    "plain": [1024, 2048] if quick else [2**n for n in range(12, 19)],
    "yarn": [2048] if quick else [2**15, 2**17, 2**18, 2**19],
  }
  runs = {}
  for name in (name for name in plans if name in parts):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
      runs[name] = pool.submit(prefills, plans[name], name == "yarn").result()
  tables = {"prefills": [row for rows in runs.values() for row in rows]} if runs else {}
  if "decode" in parts:
    tables["decode"] = decode_steps("tiny" if quick else "slice", (4096, 32_768))
  report.publish(tables, chunk=_CHUNK)

  titles = {
    "ms_per_token": "ms per token of the latest turn",
    "peak_gib": "Peak memory, GiB",
    "compilations": "Programs compiled",
  }
  with report.plot("long_context", 3) as panels:
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
      for name, rows in runs.items():
        axes.semilogx(
          [row["tokens"] for row in rows], [row[key] for row in rows], "o-", base=2, label=name
        )
      axes.set(xlabel="context, tokens", title=title, ylim=(0, None))
    if runs:
      panels[0].legend(frameon=False)


if __name__ == "__main__":
  report.run(main)
