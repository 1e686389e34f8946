"""The flags that name a model and a prompt, shared by `generate` and `score`."""

import numpy as np
from absl import flags

import fnx
from fnx.engine.engine import CHUNK
from fnx.errors import FnxError, one_line


def define_flags(values: flags.FlagValues) -> None:
  def choice(name: str, choices: list[str], text: str) -> None:
    flags.DEFINE_enum(name, None, choices, text, values)

  flags.DEFINE_string("model", None, "A folder or a Hugging Face id; else the bundled one.", values)
  flags.DEFINE_string("prompt", None, "The text.", values)
  flags.DEFINE_string("tokens", None, "A .npy file of token ids, in place of --prompt.", values)
  flags.DEFINE_bool("chat", False, "Wrap --prompt in the checkpoint's chat template.", values)
  flags.DEFINE_integer("chunk", CHUNK, "Most tokens per prefill step.", 1, flag_values=values)
  choice("dtype", ["float32", "bfloat16"], "Of weights and caches; else the checkpoint's.")


def open_model_and_prompt(
  values: flags.FlagValues, mtp_hidden_norm: str | None = None
) -> tuple[fnx.Engine, np.ndarray]:
  if (values.prompt is None) == (values.tokens is None):
    raise FnxError("give either --prompt=TEXT or --tokens=IN.npy")
  if values.prompt == "":
    raise FnxError("the prompt is empty")
  prompt = values.prompt or _read_tokens(values.tokens)
  engine = fnx.load(values.model, dtype=values.dtype, mtp_hidden_norm=mtp_hidden_norm)
  return engine, engine.encode(prompt, chat=values.chat)


def _read_tokens(path: str) -> np.ndarray:
  try:
    with open(path, "rb") as file:
      return np.lib.format.read_array(file)
  except ValueError as error:
    raise FnxError(f"{path} is not a .npy file of token ids: {one_line(error)}") from error
