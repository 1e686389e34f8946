"""Probe an OpenAI-compatible server for the faults that engines for this model have."""

import os

from absl import flags

from fnx.cli import findings, inputs, outputs
from fnx.diagnostics import write_samples
from fnx.diagnostics.endpoint import Endpoint
from fnx.diagnostics.probes import run_probes
from fnx.diagnostics.samples import MOST_ALTERNATIVES
from fnx.errors import FnxError
from fnx.text.tokenizer import Tokenizer


def define_flags(values: flags.FlagValues) -> None:
  findings.define_flags(values)
  flags.DEFINE_string("url", None, "The server's API, such as http://127.0.0.1:8000/v1.", values)
  flags.DEFINE_string("api_key", None, "Its key; else $FNX_API_KEY.", values)
  flags.DEFINE_string("name", None, "The model's id there; else the one that it lists.", values)
  flags.DEFINE_integer("top", 20, "Alternatives for each token.", 1, MOST_ALTERNATIVES - 1, values)
  flags.DEFINE_integer("context", None, "The most tokens that the server takes.", 1, None, values)
  flags.DEFINE_integer("seed", 0, "Of the prompts and the replies.", 0, None, values)
  flags.DEFINE_string("out", None, "A .jsonl file to keep its answers in, for `diff`.", values)


def run(values: flags.FlagValues) -> None:
  if not values.url:
    raise FnxError("give --url=http://HOST:PORT/v1")
  out = values.out and outputs.file(values, "OUT.jsonl")
  if out and out.suffix != ".jsonl":
    raise FnxError(f"--out must name a .jsonl file, not {values.out}")
  plot = outputs.plot(values)
  checkpoint = inputs.open_for_a_run(values, needs_head=False)
  config = checkpoint.config
  tokenizer = Tokenizer(checkpoint.files) if "tokenizer.json" in checkpoint.files else None
  key = values.api_key or os.environ.get("FNX_API_KEY")
  server = Endpoint(values.url, tokenizer, config.vocab_size, values.name, key, values.top)
  samples = run_probes(server, config, tokenizer, values.seed, values.context)
  if out:
    write_samples(out, samples)
  findings.judge(values, checkpoint, samples, plot)
