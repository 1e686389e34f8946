"""How many tokens does a drafted round of the bundled model yield, on text it never saw?"""

from typing import Any

import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments import report
from fnx.train import held_out_documents, standard_library

_MODEL = flags.DEFINE_string("model", None, "A checkpoint; by default the bundled model.")
_DEPTH, _PROMPT_TOKENS, _NEW_TOKENS = 3, 64, 96


def held_out_prompts(engine: fnx.Engine, count: int) -> list[np.ndarray]:
  """Spans spread evenly through the part of the standard library that training holds out."""
  tokens = np.concatenate([engine.encode(text) for text in held_out_documents(*standard_library())])
  starts = np.linspace(0, len(tokens) - _PROMPT_TOKENS, count, dtype=int)
  return [tokens[start : start + _PROMPT_TOKENS] for start in starts]


def measure(engine: fnx.Engine, prompts: list[np.ndarray], temperature: float) -> dict[str, Any]:
  yields: list[int] = []
  drafted_s = serial_s = 0.0
  same = 0
  for seed, prompt in enumerate(tqdm(prompts, f"temperature {temperature}", leave=False)):
    steps: list[list[int]] = []
    drafted = engine.generate(
      prompt, _NEW_TOKENS, _DEPTH, temperature, seed, on_tokens=steps.append
    )
    serial = engine.generate(prompt, _NEW_TOKENS, 0, temperature, seed)
    yields += map(len, steps[1:])  # the first step is the prefill
    drafted_s, serial_s = drafted_s + drafted.decode_s, serial_s + serial.decode_s
    same += drafted.tokens == serial.tokens
  return {
    "temperature": temperature,
    "rounds": len(yields),
    "tokens_per_round": float(np.mean(yields)),
    "survival": [float(np.mean(np.array(yields) > draft)) for draft in range(1, _DEPTH + 1)],
    "speed_up": serial_s / drafted_s,
    "equal_to_serial": f"{same}/{len(prompts)}",
  }


def main() -> None:
  engine = fnx.load(_MODEL.value)
  prompts = held_out_prompts(engine, 4 if report.QUICK.value else 64)
  rows = [measure(engine, prompts, temperature) for temperature in (0.0, 0.7)]
  report.publish(rows, depth=_DEPTH, prompt_tokens=_PROMPT_TOKENS, new_tokens=_NEW_TOKENS)
  with report.plot("acceptance") as axes:
    for row in rows:
      label = f"temperature {row['temperature']}: {row['tokens_per_round']:.2f} tokens per round"
      axes.plot(range(1, _DEPTH + 1), row["survival"], marker="o", label=label)
    axes.set(xticks=range(1, _DEPTH + 1), xlabel="draft", ylim=(0, 1))
    axes.set(ylabel="share of rounds that accept it", title="Drafts on held-out prompts")
    axes.legend(frameon=False)


if __name__ == "__main__":
  report.run(main)
