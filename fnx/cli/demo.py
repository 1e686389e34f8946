"""Stream text from the bundled model, and check it against serial and reference decoding."""

from collections.abc import Sequence

import numpy as np
from absl import flags

import fnx
from fnx.cli.streaming import describe_rounds, describe_rows, print_generation
from fnx.errors import FnxError
from fnx.reference import ReferenceDecoder, reference_draw
from fnx.speculative import sampling_noise

_PROMPT = "class Cache:\n    def __init__(self"
_TOKENS = 128
_TEMPERATURE = 0.7


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("prompt", None, "Python code to continue.", values)
  flags.DEFINE_integer("seed", 0, "Of the sampling noise.", flag_values=values)


def run(values: flags.FlagValues) -> None:
  engine = fnx.load(dtype="float32")
  text = _PROMPT if values.prompt is None else values.prompt
  prompt = engine.encode(text)
  settings = {"max_tokens": _TOKENS, "temperature": _TEMPERATURE, "seed": values.seed}

  print(f"The bundled model: float32, temperature {_TEMPERATURE}, 3 drafts per round.\n")
  drafted = print_generation(engine, prompt, lead=text, depth=3, **settings)
  print(f"\n{describe_rounds(drafted)}\n{describe_rows(drafted)}", flush=True)

  # A batch keeps its drafter at depth 0, which spares compiling a second prefill.
  serial = engine.batch(1).submit(prompt, depth=0, **settings).result()
  print(f"serial decoding:   {_verdict(drafted.tokens, serial.tokens)}", flush=True)

  reference = ReferenceDecoder(engine.config, engine.weights.tensors())
  logits = reference.score(prompt)[-1]
  expected = []
  for position in range(len(prompt), len(prompt) + len(drafted.tokens)):
    noise = np.asarray(sampling_noise(values.seed, position, len(logits)))
    expected.append(reference_draw(logits, noise, temperature=_TEMPERATURE))
    logits = reference.step(expected[-1])
  tie = reference.first_near_tie()
  excuse = (
    f", with a near-tie at position {tie}" if expected != drafted.tokens and tie is not None else ""
  )
  print(f"reference decoder: {_verdict(drafted.tokens, expected)}{excuse}")
  if serial.tokens != drafted.tokens or (expected != drafted.tokens and not excuse):
    raise FnxError("the tokens differ, so the exactness contract does not hold on this machine")


def _verdict(ours: Sequence[int], theirs: Sequence[int]) -> str:
  if ours == theirs:
    return f"the same {len(ours)} tokens"
  first = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
  return f"DIFFERENT from new token {first} on"
