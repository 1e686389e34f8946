"""What does a long context cost in time, memory and compilations?

The bundled model prefills one conversation, whose length doubles with each turn. The time is that
of the latest turn. The run with YaRN is a new process with fewer turns. `decode` times a step
of `slice` on caches of random values.
"""

import functools
import statistics
import time
from typing import Any

import jax
import numpy as np
from absl import flags

import fnx
from experiments.support import report
from fnx.diagnostics import harness
from fnx.model import commit, forward, initial_state
from fnx.ple import HostGather
from fnx.train import held_out_documents, standard_library
from fnx.weights import PRESETS, Weights, random_weights, read

_PARTS = flags.DEFINE_list("parts", "plain,yarn,decode", "Which of the three to run.")
_CHUNK = 256
_LABELS = {"plain": "plain rotary positions", "yarn": "stretched twofold by YaRN"}


def prefills(model: str | None, lengths: list[int], yarn: bool) -> list[dict[str, Any]]:
  """One conversation that doubles with each turn. It runs alone, to own its peak memory."""
  weights = read(model, yarn=2.0 if yarn else None)
  limit = weights.config.context_limit
  lengths = sorted({min(length, limit) for length in lengths})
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


def decode_steps(name: str, weights: Weights, lengths: tuple[int, ...]) -> list[dict[str, Any]]:
  """The caches hold random values, so that every token selects blocks from all over them."""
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
      "model": name,
      "context": int(length),
      "ms_per_step": 1e3 * trial.median("seconds"),
      "ratio": trial.median("seconds") / base.median("seconds"),
      "verdict": trial.against(base),
    }
    for length, trial in trials.items()
  ]


def draw_prefills(runs: dict[str, list[dict[str, Any]]]) -> None:
  shown = {
    "ms_per_token": ("Prefill of the latest turn", "time per token, ms"),
    "peak_gib": ("Peak memory", "memory, GiB"),
    "compilations": ("Compilations so far", "programs"),
  }
  with report.plot("long_context", 3, sharex=True) as panels:
    for axes, (key, (title, unit)) in zip(panels, shown.items(), strict=True):
      for name, rows in runs.items():
        lengths = [row["tokens"] for row in rows]
        axes.semilogx(lengths, [row[key] for row in rows], "o-", base=2, label=_LABELS[name])
      highest = max(row[key] for rows in runs.values() for row in rows)
      axes.set(xlabel="context, tokens", ylabel=unit, title=title, ylim=(0, 1.1 * highest))
    report.legend(panels[0])


def draw_steps(steps: list[dict[str, Any]]) -> None:
  with report.plot("long_decoding") as (axes,):
    axes.bar([f"{row['context']:,}" for row in steps], [row["ms_per_step"] for row in steps])
    axes.set(xlabel="context, tokens", ylabel="time, ms", title="One decoding step")


def main() -> None:
  quick = report.QUICK.value
  model = report.MODEL.value
  parts = _PARTS.value
  if not parts or set(parts) - {"plain", "yarn", "decode"}:
    raise fnx.FnxError("--parts takes some of plain, yarn and decode")
  plans = {
    "plain": [_CHUNK, 2 * _CHUNK] if quick else [2**n for n in range(12, 19)],
    "yarn": [2 * _CHUNK] if quick else [2**15, 2**17, 2**18, 2**19],
  }
  names = [name for name in plans if name in parts]
  report.checkpoint(tokenizer=bool(names))
  runs = {name: harness.alone(prefills, model, plans[name], name == "yarn") for name in names}
  tables = {"prefills": [row for rows in runs.values() for row in rows]} if runs else {}
  if "decode" in parts:
    preset = "tiny" if quick else "slice"
    weights = read(model, dtype="bfloat16") if model else random_weights(PRESETS[preset])
    contexts = (512, 4096) if quick else (4096, 32_768)
    tables["decode"] = decode_steps(model or preset, weights, contexts)
  report.publish(tables, chunk=_CHUNK)
  if runs:
    draw_prefills(runs)
  if "decode" in parts:
    draw_steps(tables["decode"])


if __name__ == "__main__":
  report.run(main)
