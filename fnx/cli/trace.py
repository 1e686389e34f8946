"""Write every layer's activations, row ids, blocks and experts to a safetensors file."""

from absl import flags

from fnx.cli import inputs, outputs
from fnx.diagnostics import record_trace, write_trace


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_flags(values)
  flags.DEFINE_string("out", None, "The .safetensors file to write.", values)
  flags.DEFINE_list("names", None, "Patterns such as layers.*.mlp.gate; else all.", values)


def run(values: flags.FlagValues) -> None:
  out = outputs.file(values, "OUT.safetensors")
  engine, prompt = inputs.open_model_and_prompt(
    values, check=lambda opened: outputs.spare_the_model(out, opened.found, outputs.is_a_trace)
  )
  write_trace(out, record_trace(engine, prompt, chunk=values.chunk, names=values.names))
