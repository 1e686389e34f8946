"""Why can an engine that verifies replayed tokens a second time stop for ever?

After a rejected draft, such an engine restores its state and decodes the kept tokens again,
in a narrower batch. If logits depend on the batch's shape, a near-tie can flip there. The replay
is then rejected, the same state is restored, the same drafts are made, and so on.
Flips are rare, so the 120 requests start at the closest ties among 102,400 held-out positions. One
counts as stalled after 50 restores with no output.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import report
from experiments.support.prompts import held_out_prompts
from fnx.model import Params, State, commit, forward, initial_state
from fnx.ple import HostGather
from fnx.speculative import checkpoint, rollback

_NOISE = flags.DEFINE_float("noise", 0, "Simulated shape dependence, for the inexact arms.", 0)
_SPAN = 64
_NEW_TOKENS = 12
_CAPACITY = 96
_STALL_RESTORES = 50  # of one checkpoint with no output, after which a request counts as stuck

_save = jax.jit(checkpoint)
_restore = jax.jit(rollback)


class Target:
  """Greedy decoding with a program for each batch width, as in an engine that does not pad."""

  def __init__(self, engine: fnx.Engine, exact: bool, depth: int) -> None:
    model = engine.model.clone(exact=exact)
    gather = HostGather(engine.weights.table)

    def step(params: Params, state: State, tokens: jax.Array, kept: jax.Array) -> Any:
      logits, trail = forward(model, params, state, tokens[None], gather)
      return commit(state, trail, kept), logits[0]

    self.depth = depth
    self.noise = 0.0 if exact else _NOISE.value
    self.blank = initial_state(model, 1, _CAPACITY)
    self._params = engine.weights.params
    self._step = jax.jit(step)

  def feed(self, state: State, tokens: Any, kept: int | None = None) -> tuple[State, np.ndarray]:
    """Commits all the tokens, or the first `kept`. Returns the logits after each."""
    count = len(tokens) if kept is None else kept
    state, logits = self._step(self._params, state, np.array(tokens, np.int32), count)
    if self.noise and len(tokens) <= self.depth + 1:
      # The same at each width, as a kernel's error is.
      logits += np.random.default_rng(len(tokens)).normal(0, self.noise, logits.shape[1])
    return state, np.asarray(logits)


@dataclasses.dataclass
class Run:
  tokens: list[int] = dataclasses.field(default_factory=list)
  restores: int = 0
  stalled: bool = False
  emitted_by_pass: list[int] = dataclasses.field(default_factory=lambda: [0])


def closest_ties(target: Target, spans: list[np.ndarray], count: int) -> list[tuple[int, int]]:
  """The (span, position) pairs whose two best next tokens lie closest."""
  gaps = [
    np.diff(np.sort(target.feed(target.blank, span)[1])[:, -2:])[:, 0]
    for span in tqdm(spans, "finding ties", leave=False)
  ]
  return [divmod(int(index), _SPAN) for index in np.argsort(gaps, axis=None)[:count]]


def serial(target: Target, state: State, token: int) -> list[int]:
  tokens = [token]
  for _ in range(_NEW_TOKENS):
    state, logits = target.feed(state, tokens[-1:])
    tokens.append(int(logits.argmax()))
  return tokens[1:]


def lookup(text: list[int], depth: int) -> list[int]:
  """Drafts what followed the last token before. Asked again, it gives the same answer."""
  earlier = [i for i, token in enumerate(text[:-1]) if token == text[-1]]
  return (text[earlier[-1] + 1 if earlier else -1 :] * depth)[:depth]


def speculate(target: Target, state: State, prompt: list[int], reverify: bool) -> Run:
  depth = target.depth
  run = Run()
  futile = 0
  while len(run.tokens) < _NEW_TOKENS and not run.stalled:
    text = prompt + run.tokens
    restores_before = run.restores
    window = [text[-1], *lookup(text, depth)]
    saved = _save(state)
    state, logits = target.feed(state, window)
    best = logits.argmax(-1).tolist()
    kept = next((i + 1 for i in range(depth) if window[i + 1] != best[i]), depth + 1)
    new = best[:kept]
    if kept <= depth:
      run.restores += 1
      state, logits = target.feed(_restore(state, saved), window[:kept])
      if reverify and logits.argmax(-1).tolist() != new:
        run.restores += 1
        state = _restore(state, saved)
        new = []
    run.tokens = (run.tokens + new)[:_NEW_TOKENS]
    futile = 0 if new else futile + run.restores - restores_before
    run.stalled = futile >= _STALL_RESTORES
    run.emitted_by_pass.append(len(run.tokens))
  return run


def summarise(runs: list[Run], truths: list[list[int]]) -> dict[str, Any]:
  partings = []
  for request, (run, truth) in enumerate(zip(runs, truths, strict=True)):
    if differing := [i for i, token in enumerate(run.tokens) if token != truth[i]]:
      partings.append(f"request {request}, token {differing[0]}")
  return {
    "tokens": sum(len(run.tokens) for run in runs),
    "restores": sum(run.restores for run in runs),
    "stalls": sum(run.stalled for run in runs),
    "differing_requests": len(partings),
    "first_difference": partings[0] if partings else "none",
  }


def main() -> None:
  engine = fnx.load(report.checkpoint(tokenizer=True, dtype="bfloat16"))
  depth = 1 if report.QUICK.value else 3  # each width up to a round's is a program to compile
  searched, requests = (40, 6) if report.QUICK.value else (1600, 120)
  spans = held_out_prompts(engine, searched, _SPAN)
  targets = {exact: Target(engine, exact, depth) for exact in (False, True)}
  ties = closest_ties(targets[False], spans, requests)
  runs: dict[tuple[bool, bool], list[Run]] = {(e, r): [] for e in targets for r in (True, False)}
  truths: dict[bool, list[list[int]]] = {exact: [] for exact in targets}
  for span, position in tqdm(ties, "decoding", leave=False):
    prompt = spans[span][: position + 1].tolist()
    for exact, target in targets.items():
      state, _ = target.feed(target.blank, spans[span], kept=position)
      truths[exact].append(serial(target, state, prompt[-1]))
      for reverify in (True, False):
        runs[exact, reverify].append(speculate(target, state, prompt, reverify))

  rows = [
    {
      "exact": exact,
      "reverify": reverify,
      "added_noise": f"{targets[exact].noise:g}",
      **summarise(own, truths[exact]),
    }
    for (exact, reverify), own in runs.items()
  ]
  report.publish(
    {"arms": rows}, requests=requests, positions_searched=searched * _SPAN, depth=depth
  )
  if not rows[0]["stalls"]:
    print("\nNo near-tie flipped on this back end. --noise=1e-3 simulates one that strays further.")
  shown = next((i for i, run in enumerate(runs[False, True]) if run.stalled), 0)
  with report.plot("replay_livelock") as (axes,):
    for ((exact, reverify), own), style in zip(
      runs.items(), ("r-", "C0--", "k-.", "g:"), strict=True
    ):
      label = (
        f"{'exact' if exact else 'inexact'}, replay {'re-verified' if reverify else 'accepted'}"
      )
      label += ", noise added" if targets[exact].noise else ""
      axes.plot(own[shown].emitted_by_pass, style, label=label)
    axes.set(
      xlabel="verification passes", ylabel="tokens emitted", title=f"Progress of request {shown}"
    )
    axes.locator_params(integer=True)
    report.legend(axes, columns=2)


if __name__ == "__main__":
  report.run(main)
