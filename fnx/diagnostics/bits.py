"""Rule 4: whether this machine gives the bundled hashes, and what would run outside the kernels.

`make bits` writes those hashes anew, after a deliberate change of bits.
"""

import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnx.diagnostics import stepping
from fnx.diagnostics.contract import Outcome
from fnx.engine import Engine
from fnx.ops import arithmetic, fallbacks, find_backend, probes
from fnx.ops.arithmetic import Bits, Hashes, digest
from fnx.ops.cpu import library
from fnx.ops.cpu.backend import Cpu
from fnx.programs import monkeypatches
from fnx.speculative import Cursor, Decoder, LookupDrafter, MtpDrafter, Sampler
from fnx.validation.arguments import checked
from fnx.weights import read

# Long enough that attention is sparse.
_PROMPT = "".join(f"def power_{n}(x):\n    return x ** {n}\n\n\n" for n in range(24))
_SETTINGS: dict[str, Any] = {
  "max_tokens": 48,
  "depth": 0,
  "temperature": 0.9,
  "seed": 7,
  "top_p": 0.95,
  "repetition_penalty": 1.1,
  "presence_penalty": 0.3,
  "stop_tokens": [],
  "logprobs": 0,
}


def model_hashes(backend: str) -> Hashes:
  narrow, wide = (Engine(read(dtype=x), backend=backend) for x in ("bfloat16", "float32"))
  reply = narrow.generate(_PROMPT, **_SETTINGS)
  return {
    "logits in bfloat16": digest(narrow.score(_PROMPT)),
    "logits in float32": digest(wide.score(_PROMPT)),
    "sampled tokens": digest(np.array(reply.tokens, np.int32)),
    "log-probabilities": digest(np.array(reply.logprobs, np.float32)),
  }


@checked
def check_bits(backend: str = "auto") -> Iterator[Outcome]:
  """Checks a back end against the bundled hashes. Rule 4, for a back end that claims it."""
  chosen = find_backend(backend)
  if chosen.name in ("xla", "cpu-amx"):
    return
  bundled = arithmetic.bundled()

  def outcome(claim: str, found: Hashes, expected: Hashes) -> Outcome:
    wrong = arithmetic.differing(found, expected)
    detail = f"{len(wrong)} of {len(expected)} differ" + "".join(f", first {x}" for x in wrong[:1])
    return Outcome(4, f"{claim} = hashes of arithmetic {bundled.version}", not wrong, detail)

  if isinstance(chosen, Cpu):
    yield outcome("ops and formats", library.hashes(chosen.isa), bundled.ops)
  else:
    yield outcome("ops and formats", dict(probes.hashes(chosen)), bundled.calls)
  yield outcome("the bundled model", model_hashes(chosen.name), bundled.model)


def in_xla(engine: Engine) -> list[str]:
  """A line for each part whose arithmetic the engine's kernels do not run, with the cause."""
  model = engine.model.unread
  is_stock = model.parts.are_stock
  if find_backend(model.backend).name == "xla" or (is_stock and monkeypatches.name_of_the_code()):
    return []
  config = model.config
  stock = MtpDrafter(model) if config.mtp_num_hidden_layers else LookupDrafter()
  drafter = stock if model.parts.drafter is None else model.parts.drafter
  cursor = Cursor.of(Sampler.of(config.vocab_size), 2, 1)

  def one_round(params: Any, cursor: Cursor) -> Any:
    rows = jnp.zeros((1, 2, len(config.ple_layer_ids), config.ple_embed_dim))
    decoder = Decoder(model, stepping.given_rows(rows), drafter)
    return decoder.round(params, decoder.start(1, 2), cursor, 1)

  return list(
    map(str, fallbacks.found_in(jax.make_jaxpr(one_round)(engine.weights.params, cursor)))
  )


def rewrite() -> None:
  """The version goes up if a hash has changed. It stays if some were only added or removed."""
  old = arithmetic.bundled()
  ops = library.hashes("portable")
  calls = dict(probes.hashes(find_backend("cpu-portable")))
  model = model_hashes("cpu")
  pairs = (ops, old.ops), (calls, old.calls), (model, old.model)
  has_changed = any(was.get(name, x) != x for now, was in pairs for name, x in now.items())
  new = Bits(old.version + has_changed, ops, calls, model)
  arithmetic.FILE.write_text(json.dumps(new._asdict(), indent=2) + "\n")
  print(f"Wrote arithmetic {new.version}." + " Describe it in CHANGELOG.md." * has_changed)
