"""In reinforcement learning, does the trainer see the probabilities that the sampler drew from?

An adapter on the bundled model learns by policy gradient to write replies that parse as Python.
Each of 40 steps samples 32 replies of 24 tokens, with drafts and in batches. A token's mismatch is
how far the ratio of the trainer's probability to the sampler's is from 1. A reward is the share of
replies that parse, over the first or the last 5 steps.
"""

import ast
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import report
from fnx.model import FlashNext, Params
from fnx.ple import HostGather
from fnx.train import token_logprobs
from fnx.weights import Adapter

_SEEDS = flags.DEFINE_integer("seeds", 3, "Runs of each arm.", 1)
_STEPS = flags.DEFINE_integer("steps", 40, "Updates in a run.", 1)
_PROMPTS = ("def parse(self", "class Reader(", "for name in ", "if not isinstance(")
_ARMS = {"exact": True, "exact=False": False}
_LEARNING_RATE = 3e-3
# Nothing may reshape the distribution, or the reported probabilities would not be the policy's.
_SAMPLING: dict[str, Any] = {
  "temperature": 1.0,
  "top_k": 0,
  "top_p": 1.0,
  "min_p": 0.0,
  "presence_penalty": 0.0,
  "frequency_penalty": 0.0,
  "repetition_penalty": 1.0,
  "stop_tokens": [],
  "logprobs": 0,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollouts:
  tokens: np.ndarray  # [B, T]: a prompt, its reply and padding
  is_reply: np.ndarray  # [B, T - 1], like the log-probabilities
  logprobs: np.ndarray  # the sampler's
  rewards: np.ndarray  # [prompts, replies to each]


def reward(program: str) -> float:
  """1 if it parses as Python up to the end of some line, and so finishes the prompt's statement."""
  lines = program.split("\n")[:-1]
  return float(any(_parses("\n".join(lines[: count + 1])) for count in range(len(lines))))


def _parses(source: str) -> bool:
  with warnings.catch_warnings(action="ignore"):
    try:
      return bool(ast.parse(source))
    except (SyntaxError, ValueError):
      return False


def sample(engine: fnx.Engine, each: int, length: int, generator: np.random.Generator) -> Rollouts:
  prompts = [engine.encode(prompt) for prompt in _PROMPTS for _ in range(each)]
  batch = engine.batch()
  seeds = generator.integers(2**31, size=len(prompts)).tolist()
  tickets = [
    batch.submit(prompt, length, seed=seed, **_SAMPLING)
    for prompt, seed in zip(prompts, seeds, strict=True)
  ]
  tokens = np.zeros((len(prompts), max(map(len, prompts)) + length), np.int32)
  is_reply = np.zeros(tokens[:, 1:].shape, bool)
  logprobs = np.zeros(is_reply.shape, np.float32)
  rewards = []
  for row, (prompt, ticket) in enumerate(zip(prompts, tickets, strict=True)):
    reply = ticket.result()
    tokens[row, : len(prompt) + length] = [*prompt, *reply.tokens]
    is_reply[row, len(prompt) - 1 :][:length] = True
    logprobs[row, is_reply[row]] = reply.logprobs
    rewards.append(reward(f"{_PROMPTS[row // each]}{reply.text}"))
  return Rollouts(tokens, is_reply, logprobs, np.array(rewards, np.float32).reshape(-1, each))


def trainer(model: FlashNext, gather: HostGather, optimiser: Any) -> Callable[..., Any]:
  """A compiled step, which also returns the log-probabilities that it saw."""

  def loss(adapter: Adapter, base: Params, rollouts: Rollouts) -> tuple[jax.Array, jax.Array]:
    logprobs = token_logprobs(model, adapter.apply(base), rollouts.tokens, gather)
    ratios = jnp.exp(jnp.where(rollouts.is_reply, logprobs - rollouts.logprobs, 0))
    advantages = (rollouts.rewards - rollouts.rewards.mean(1, keepdims=True)).reshape(-1, 1)
    return -(ratios * advantages).mean(where=rollouts.is_reply), logprobs

  def step(adapter: Adapter, moments: Any, base: Params, rollouts: Rollouts) -> Any:
    gradients, logprobs = jax.grad(loss, has_aux=True)(adapter, base, rollouts)
    updates, moments = optimiser.update(gradients, moments)
    return optax.apply_updates(adapter, updates), moments, logprobs

  return fnx.jit(step)


def measure(rollouts: Rollouts, trainers_logprobs: jax.Array) -> dict[str, float]:
  differences = (np.asarray(trainers_logprobs, float) - rollouts.logprobs)[rollouts.is_reply]
  mismatch = np.abs(np.expm1(differences))
  return {
    "reward": float(rollouts.rewards.mean()),
    "tokens": len(mismatch),
    "unequal": int(np.count_nonzero(differences)),
    "mean_mismatch": float(mismatch.mean()),
    "worst_mismatch": float(mismatch.max()),
  }


def main() -> None:
  quick = report.QUICK.value
  seeds = 1 if quick and not _SEEDS.present else _SEEDS.value
  steps = 2 if quick and not _STEPS.present else _STEPS.value
  each = 2 if quick else 8
  length = 8 if quick else 24
  engine = fnx.load(report.checkpoint(tokenizer=True, dtype="bfloat16"))
  base = engine.weights.params
  optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(_LEARNING_RATE))
  runs: list[dict[str, Any]] = []
  for arm, is_exact in _ARMS.items():
    step = trainer(engine.model.clone(exact=is_exact), HostGather(engine.weights.table), optimiser)
    for seed in range(seeds):
      generator = np.random.default_rng(seed)
      adapter = Adapter.new(engine.config, seed=seed)
      moments = optimiser.init(adapter)
      history = []
      for _ in tqdm(range(steps), f"{arm}, seed {seed}", unit="step", leave=False):
        engine.use_params(adapter.apply(base))
        rollouts = sample(engine, each, length, generator)
        adapter, moments, logprobs = step(adapter, moments, base, rollouts)
        history.append(measure(rollouts, logprobs))
      runs.append({"arm": arm, "seed": seed, **_summary(history), "steps": history})
  report.publish({"runs": runs})
  _plot(runs)
  if any(run["unequal_tokens"] for run in runs if _ARMS[run["arm"]]):
    raise fnx.FnxError("in the exact arm, the trainer's probabilities are not the sampler's")


def _summary(history: list[dict[str, float]]) -> dict[str, Any]:
  def column(name: str) -> np.ndarray:
    return np.array([step[name] for step in history])

  ends = max(len(history) // 8, 1)
  return {
    "first_reward": column("reward")[:ends].mean(),
    "last_reward": column("reward")[-ends:].mean(),
    "tokens": int(column("tokens").sum()),
    "unequal_tokens": int(column("unequal").sum()),
    "mean_mismatch_percent": 100 * column("mean_mismatch").mean(),
    "worst_mismatch_percent": 100 * column("worst_mismatch").max(),
  }


def _plot(runs: list[dict[str, Any]]) -> None:
  curves = (
    ("reward", 100, "Reward", "replies that parse, %"),
    ("mean_mismatch", 100, "Mean mismatch", "|trainer / sampler - 1|, %"),
    ("worst_mismatch", 100, "The worst token's mismatch", "|trainer / sampler - 1|, %"),
  )
  with report.plot("on_policy", len(curves), sharex=True) as panels:
    for axes, (key, factor, title, label) in zip(panels, curves, strict=True):
      for run in runs:
        values = [factor * step[key] for step in run["steps"]]
        colour = "C0" if _ARMS[run["arm"]] else "C1"
        axes.plot(values, color=colour, alpha=0.7, label=f"{run['arm']} (a line for each seed)")
      axes.set(title=title, xlabel="training step", ylabel=label)
    report.legend(*panels)


if __name__ == "__main__":
  report.run(main)
