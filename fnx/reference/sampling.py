"""One draw, with the noise given."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fnx.reference.maths import best, softmax


def reference_draw(
  logits: np.ndarray,
  noise: np.ndarray,
  *,
  temperature: float = 0.0,
  top_k: int = 0,
  top_p: float = 1.0,
  min_p: float = 0.0,
  presence_penalty: float = 0.0,
  seen: Collection[int] = (),
  repetition_penalty: float = 1.0,
  frequency_penalty: float = 0.0,
  logit_bias: Mapping[int, float] | None = None,
  prompt: Sequence[int] = (),
  thinking_budget: int | None = None,
  think_tokens: tuple[int, int] | None = None,
) -> int:
  """The token that Gumbel `noise` [V] picks from logits [V].

  `seen` is the reply so far. `think_tokens` are the ids of <think> and </think>.
  """
  if thinking_budget is not None and think_tokens and len(seen) >= thinking_budget:
    opening, closing = think_tokens
    marks = [token for token in prompt if token in think_tokens]
    if (opening in seen or marks[-1:] == [opening]) and closing not in seen:
      return closing
  scores = np.array(logits, np.float64)
  for token, bias in (logit_bias or {}).items():
    scores[token] += bias
  for token in {*prompt, *seen}:
    scores[token] *= repetition_penalty if scores[token] < 0 else 1 / repetition_penalty
  for token in seen:
    scores[token] -= frequency_penalty
  scores[list(set(seen))] -= presence_penalty
  if temperature == 0:
    return int(np.argmax(scores))
  scores /= temperature
  ids, _ = best(scores, top_k or len(scores))
  chances = softmax(scores[ids])
  kept = []
  mass = 0.0
  for token, chance in zip(ids, chances, strict=True):
    if chance >= min_p * chances[0]:
      kept.append(token)
    mass += chance
    if mass >= top_p and top_p < 1:
      break
  return max(sorted(kept), key=lambda token: scores[token] + noise[token])
