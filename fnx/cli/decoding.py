"""The flags that say how to decode, which `generate`, `chat` and `serve` share."""

from typing import Any

from absl import flags

import fnx
from fnx.errors import FnxError
from fnx.memory.size_classes import PREFIX_GRID
from fnx.speculative import DEEPEST, DRAFTERS, STRATEGIES
from fnx.validation.json_files import parse_object

_FLOATS = {
  "temperature": "0 is greedy.",
  "top_p": "Keep this much probability; 1 is off.",
  "min_p": "Least chance, as a share of the best.",
  "presence_penalty": "Taken off generated ids.",
  "frequency_penalty": "Taken off an id for each time it was generated.",
  "repetition_penalty": "Shrinks ids of the prompt and the reply; 1 is off.",
}
_OF_A_REQUEST = (*_FLOATS, "top_k", "seed", "thinking_budget", "stop", "max_tokens", "depth")
OF_A_BATCH = ("drafter", "rollback", "draft_vocab", "chunk")


class _NumberOrFile(flags.ArgumentParser):
  def parse(self, argument: str) -> int | str:
    return int(argument) if str(argument).removeprefix("-").isdecimal() else argument


def define_draft_flags(values: flags.FlagValues) -> None:
  meaning = "Drafts in each round, up to 15; 0 is off. By default, those that are likely to pay."
  flags.DEFINE_integer("depth", None, meaning, 0, DEEPEST, values)
  flags.DEFINE_enum("drafter", "mtp", DRAFTERS, "Where drafts come from.", values)
  flags.DEFINE_enum("rollback", "trail", STRATEGIES, "How drafts are undone.", values)
  meaning = "The head drafts only the ids in this file, or those below this number."
  flags.DEFINE(_NumberOrFile(), "draft_vocab", None, meaning, values, flags.ArgumentSerializer())
  flags.DEFINE_enum("mtp_hidden_norm", None, ["joint", "stream"], "The head's input norm.", values)


def define_speed_flags(values: flags.FlagValues) -> None:
  """None of these changes a token."""
  define_draft_flags(values)
  flags.DEFINE_integer("prefix_budget_mib", 4096, "The prefix cache's size.", 1, None, values)
  flags.DEFINE_integer("prefix_grid", PREFIX_GRID, "Spacing of its checkpoints.", 1, None, values)


def define_request_flags(values: flags.FlagValues, max_tokens: int) -> None:
  flags.DEFINE_integer("max_tokens", max_tokens, "Most tokens to generate.", 1, flag_values=values)
  for name, meaning in _FLOATS.items():
    flags.DEFINE_float(name, None, meaning, flag_values=values)
  flags.DEFINE_integer("top_k", None, "Keep the k best tokens; 0 is off.", flag_values=values)
  flags.DEFINE_list("logit_bias", None, "ID:BIAS,ID:BIAS to add to those logits.", values)
  flags.DEFINE_integer("thinking_budget", None, "Tokens until </think> is forced.", 0, None, values)
  flags.DEFINE_integer("seed", 0, "Of the sampling noise.", flag_values=values)
  flags.DEFINE_multi_string("stop", None, "Text that ends the reply; may be repeated.", values)
  flags.DEFINE_list("stop_tokens", None, "ID,ID in place of the checkpoint's; or empty.", values)
  flags.DEFINE_string("template_options", None, "A JSON object for the chat template.", values)


def request_settings(values: flags.FlagValues) -> dict[str, Any]:
  """Keywords of `Batch.submit`."""
  settings = {name: values[name].value for name in _OF_A_REQUEST if values[name].value is not None}
  try:
    if values.stop_tokens is not None:
      settings["stop_tokens"] = [int(token) for token in values.stop_tokens]
  except ValueError as error:
    raise FnxError(f"--stop_tokens takes token ids: {error}") from error
  try:
    if values.logit_bias is not None:
      pairs = (pair.split(":") for pair in values.logit_bias)
      settings["logit_bias"] = {int(token): float(bias) for token, bias in pairs}
  except ValueError as error:
    raise FnxError(f"--logit_bias takes pairs such as 17:-2.5, not {values.logit_bias}") from error
  return settings


def template_options(values: flags.FlagValues) -> dict[str, Any]:
  return parse_object(values.template_options or "{}", "--template_options")


def batch_settings(values: flags.FlagValues) -> dict[str, Any]:
  """Keywords of `Engine.batch`."""
  settings = {name: values[name].value for name in OF_A_BATCH}
  return settings | {"drafter": None, "rollback": "trail"} if values.depth == 0 else settings


def can_draft(engine: fnx.Engine) -> bool:
  return bool(engine.config.mtp_num_hidden_layers) or engine.model.parts.drafter is not None


def prefix_settings(values: flags.FlagValues) -> dict[str, Any]:
  """Keywords of `fnx.load`."""
  return {"prefix_budget": values.prefix_budget_mib * 2**20, "prefix_grid": values.prefix_grid}


def needs_head(values: flags.FlagValues) -> bool:
  return values.depth != 0 and "mtp" in values.drafter
