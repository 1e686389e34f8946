"""Continue a prompt."""

import dataclasses
import json
import sys

from absl import flags

from fnx.cli import inputs
from fnx.cli.streaming import describe_rounds, print_generation
from fnx.engine.chunks import CHUNK
from fnx.engine.drafting import DRAFTERS, STRATEGIES
from fnx.engine.prefix_cache import PREFIX_GRID
from fnx.engine.prefixes import holds_prefixes
from fnx.errors import FnxError
from fnx.ple import Counters
from fnx.speculative import Sampling
from fnx.storage.paths import user_path

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "seed")
_DECODING = ("max_tokens", "depth", "drafter", "rollback", "adaptive", "draft_vocab", "chunk")


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_flags(values, CHUNK)
  flags.DEFINE_integer("max_tokens", 64, "Most tokens to generate.", 1, flag_values=values)
  flags.DEFINE_integer("depth", 3, "Drafts per round, up to 15; 0 is off.", 0, 15, values)
  flags.DEFINE_enum("drafter", "mtp", DRAFTERS, "Where drafts come from.", values)
  flags.DEFINE_enum("rollback", "trail", STRATEGIES, "How drafts are undone.", values)
  flags.DEFINE_bool("adaptive", False, "Choose each round's depth, up to --depth.", values)
  flags.DEFINE_integer("draft_vocab", None, "The head drafts only ids below this.", 1, None, values)
  flags.DEFINE_enum("mtp_hidden_norm", None, ["joint", "stream"], "The head's input norm.", values)
  flags.DEFINE_float("temperature", None, "0 is greedy.", flag_values=values)
  flags.DEFINE_integer("top_k", None, "Keep the k best tokens; 0 is off.", flag_values=values)
  flags.DEFINE_float("top_p", None, "Keep this much probability; 1 is off.", flag_values=values)
  flags.DEFINE_float("min_p", None, "Least chance, as a share of the best.", flag_values=values)
  flags.DEFINE_float("presence_penalty", None, "Taken off generated ids.", flag_values=values)
  flags.DEFINE_integer("seed", 0, "Of the sampling noise.", flag_values=values)
  flags.DEFINE_list("stop_tokens", None, "ID,ID in place of the checkpoint's; or empty.", values)
  flags.DEFINE_string(
    "prefix_cache", None, "A folder of prefixes to resume from and add to.", values
  )
  flags.DEFINE_integer("prefix_budget_mib", 4096, "That cache's size.", 1, None, values)
  flags.DEFINE_integer("prefix_grid", PREFIX_GRID, "Spacing of its checkpoints.", 1, None, values)
  flags.DEFINE_bool("json", False, "Print one JSON object in place of the text.", values)


def run(values: flags.FlagValues) -> None:
  settings = {
    name: getattr(values, name) for name in _SAMPLING if getattr(values, name) is not None
  }
  Sampling.of(**settings)  # a bad flag is refused before the weights are loaded
  if values.stop_tokens is not None:
    try:
      settings["stop_tokens"] = [int(token) for token in values.stop_tokens]
    except ValueError as error:
      raise FnxError(f"--stop_tokens takes token ids: {error}") from error
  settings.update({name: getattr(values, name) for name in _DECODING})
  cache = values.prefix_cache
  if cache and (values.processes or 1) > 1:
    raise FnxError(
      "--prefix_cache is tied to all the weights, which no one of several processes has"
    )
  resumes = cache and holds_prefixes(user_path(cache))

  engine, prompt = inputs.open_model_and_prompt(
    values,
    # A prefix cache is tied to all the weights, the head included.
    needs_head=bool(cache or (values.depth and "mtp" in values.drafter)),
    prefix_budget=values.prefix_budget_mib * 2**20 if cache else 0,
    prefix_grid=values.prefix_grid,
  )
  if resumes:
    engine.load_prefixes(cache)
  if values.json:
    result = engine.generate(prompt, **settings)
    print(json.dumps(dataclasses.asdict(result)), flush=True)
  else:
    result = print_generation(engine, prompt, **settings)
  rows = Counters(**{name: getattr(result, name) for name in vars(Counters())})
  experts = f"expert_bytes={result.expert_bytes} expert_blocked_s={result.expert_blocked_s:.2f}\n"
  print(
    f"{result.prompt_tokens} prompt tokens ({result.cached_tokens} cached),"
    f" {len(result.tokens)} new ({result.finish_reason})\n"
    f"{describe_rounds(result)}\n{rows}\n{experts if result.expert_bytes else ''}"
    f"compile {result.compile_s:.1f} s, prefill {result.prefill_s:.2f} s,"
    f" decode {result.decode_s:.2f} s",
    file=sys.stderr,
  )
  if cache:
    engine.save_prefixes(cache)
