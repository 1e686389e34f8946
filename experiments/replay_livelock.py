"""Why can an engine that verifies replayed tokens a second time stop for ever?

After a rejected draft, such an engine restores its checkpoint and decodes the kept tokens again,
in a narrower batch. If logits depend on the batch's shape, a near-tie can flip there. The replay
is then rejected, the same checkpoint is restored, the same drafts are made, and so on.

No noise is added here: any flip comes from the back end's own dependence on shape.
"""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import fnx
from experiments import report
from experiments.prompts import held_out_prompts
from fnx.model import FlashNext, Params, State, commit, forward, initial_state
from fnx.ple import HostGather
from fnx.speculative import checkpoint, rollback

_DEPTH = 2
_PROMPT_TOKENS = 16
_STALL_RESTORES = 50  # of one checkpoint with no output, after which a request counts as stuck


class Target:
  """Greedy decoding with a program for each batch width, as in an engine that does not pad."""

  def __init__(self, engine: fnx.Engine, exact: bool) -> None:
    self.model, self._params = engine.model.clone(exact=exact), engine.weights.params
    gather = HostGather(engine.weights.table)

    def step(params: Params, state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
      logits, trail = forward(self.model, params, state, tokens, gather)
      return commit(state, trail, tokens.shape[1]), logits[0].argmax(-1)

    self._step = jax.jit(step)

  def feed(self, state: State, tokens: list[int]) -> tuple[State, list[int]]:
    """Commits all the tokens. Returns the best token after each."""
    state, best = self._step(self._params, state, np.array([tokens], np.int32))
    return state, best.tolist()

  def prefill(self, prompt: list[int], capacity: int) -> State:
    """All of the prompt but its last token."""
    model: FlashNext = self.model
    state = initial_state(model, 1, capacity)
    for token in prompt[:-1]:
      state, _ = self.feed(state, [token])
    return state


@dataclasses.dataclass
class Run:
  tokens: list[int] = dataclasses.field(default_factory=list)
  restores: int = 0
  stalled: bool = False
  emitted_after_each_pass: list[int] = dataclasses.field(default_factory=list)


def serial(target: Target, state: State, token: int, count: int) -> list[int]:
  tokens = [token]
  for _ in range(count):
    state, best = target.feed(state, tokens[-1:])
    tokens += best
  return tokens[1:]


def lookup(text: list[int]) -> list[int]:
  """Drafts what followed the last token before. Asked again, it gives the same answer."""
  earlier = [i for i, token in enumerate(text[:-1]) if token == text[-1]]
  return (text[earlier[-1] + 1 if earlier else -1 :] * _DEPTH)[:_DEPTH]


_save, _restore = jax.jit(checkpoint), jax.jit(rollback)


def speculate(target: Target, state: State, prompt: list[int], count: int, reverify: bool) -> Run:
  run, futile = Run(), 0
  while len(run.tokens) < count and not run.stalled:
    text = prompt + run.tokens
    window, saved = [text[-1], *lookup(text)], _save(state)
    state, best = target.feed(state, window)
    accepted = next((i for i in range(_DEPTH) if window[i + 1] != best[i]), _DEPTH)
    new = best[: accepted + 1]
    if accepted < _DEPTH:
      # The replay feeds the corrected token as well, and samples only what follows it.
      run.restores += 1
      state, again = target.feed(_restore(state, saved), [text[-1], *new])
      if reverify and again[:-1] != new:
        run.restores += 1
        state, new = _restore(state, saved), []
      else:
        new = [*new, again[-1]]
    run.tokens += new
    futile = 0 if new else futile + 2
    run.stalled = futile >= _STALL_RESTORES
    run.emitted_after_each_pass.append(len(run.tokens))
  return run


def summarise(
  exact: bool, reverify: bool, runs: list[Run], truths: list[list[int]]
) -> dict[str, Any]:
  partings = [
    f"request {request}, token {i}"
    for request, (run, truth) in enumerate(zip(runs, truths, strict=True))
    for i in itertools.islice(
      (i for i, (a, b) in enumerate(zip(run.tokens, truth, strict=False)) if a != b), 1
    )
  ]
  return {
    "exact": exact,
    "reverify": reverify,
    "tokens": sum(min(len(run.tokens), len(truths[0])) for run in runs),
    "restores": sum(run.restores for run in runs),
    "stalls": sum(run.stalled for run in runs),
    "differing_requests": len(partings),
    "first_difference": partings[0] if partings else "none",
  }


def main() -> None:
  engine = fnx.load(dtype="bfloat16")
  requests, count = (4, 64) if report.QUICK.value else (80, 64)
  prompts = [prompt.tolist() for prompt in held_out_prompts(engine, requests, _PROMPT_TOKENS)]
  runs: dict[tuple[bool, bool], list[Run]] = {}
  rows = []
  for exact in (False, True):
    target, truths = Target(engine, exact), []
    for prompt in tqdm(prompts, f"exact={exact}", leave=False):
      state = target.prefill(prompt, capacity=128)
      truths.append(serial(target, state, prompt[-1], count))
      for reverify in (True, False):
        runs.setdefault((exact, reverify), []).append(
          speculate(target, state, prompt, count, reverify)
        )
    rows += [
      summarise(exact, reverify, runs[exact, reverify], truths) for reverify in (True, False)
    ]
  report.publish(
    {"arms": rows}, requests=requests, new_tokens=count, depth=_DEPTH, added_noise=False
  )

  shown = next((i for i, run in enumerate(runs[False, True]) if run.stalled), 0)
  with report.plot("replay_livelock") as (axes,):
    for ((exact, reverify), own), style in zip(
      runs.items(), ("r-", "C0--", "k-.", "g:"), strict=True
    ):
      label = (
        f"{'exact' if exact else 'inexact'}, {'re-verified' if reverify else 'accepted'} replay"
      )
      axes.plot(own[shown].emitted_after_each_pass, style, label=label)
    axes.set(xlabel="verification passes", ylabel="tokens emitted", title=f"Request {shown}")
    axes.legend(frameon=False)


if __name__ == "__main__":
  report.run(main)
