"""Continue a prompt, or a file of them."""

import json
import sys
from typing import Any

from absl import flags

import fnx
from fnx.cli import decoding, inputs, request_files
from fnx.cli.streaming import as_json, describe_rounds, print_generation
from fnx.engine import Settings, Validator
from fnx.errors import FnxError
from fnx.images.prompts import Encoded
from fnx.ple import Counters
from fnx.prefixes.files import holds_prefixes
from fnx.storage.paths import user_path


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_flags(values, chunk=None)
  decoding.define_speed_flags(values)
  decoding.define_request_flags(values, max_tokens=64)
  flags.DEFINE_string(
    "requests", None, "A JSON Lines file of requests; - is standard input.", values
  )
  flags.DEFINE_integer("batch", 8, "How many of those run at once.", 1, None, values)
  flags.DEFINE_integer(
    "logprobs", None, "Alternatives for each token; implies --json.", 0, None, values
  )
  flags.DEFINE_bool("routing", False, "Each token's experts and rows; implies --json.", values)
  flags.DEFINE_integer("n", None, "Replies to the prompt, as JSON Lines.", 1, None, values)
  flags.DEFINE_string(
    "prefix_cache", None, "A folder of prefixes to resume from and add to.", values
  )
  flags.DEFINE_bool("json", False, "Print one JSON object in place of the text.", values)


def run(values: flags.FlagValues) -> None:
  settings = decoding.request_settings(values)
  settings.update(logprobs=values.logprobs, routing=values.routing)
  cache = values.prefix_cache
  if cache and (values.processes or 1) > 1:
    raise FnxError(
      "--prefix_cache is tied to all the weights, which no one of several processes has"
    )
  resumes = cache and holds_prefixes(user_path(cache))
  lines = _read_requests(values)
  prompt = None if values.requests else inputs.read_prompt(values)

  # A prefix cache is tied to all the weights, the head included.
  checkpoint = inputs.open_for_a_run(values, bool(cache) or decoding.needs_head(values))
  validator = Validator(checkpoint)
  chat = {"chat": values.chat, "template_options": decoding.template_options(values)}
  if prompt is None:
    validator.completed(Settings(**settings))  # a bad flag is no line's fault
    requests = [request_files.checked(validator, line, settings, **chat) for line in lines]
    context = max(request.positions for request in requests)
    prompts = [request.arguments["prompt"] for request in requests if not request.error]
  else:
    prompts = [validator.encode(prompt, images=values.image, **chat)]
    context = validator.positions(prompts[0], Settings(**settings))
  width = min(values.batch, len(lines) or values.n or 1)
  options = decoding.prefix_settings(values) if cache else {}
  engine = inputs.load_engine(values, checkpoint, context, width, prompts=prompts, **options)

  if resumes:
    engine.load_prefixes(cache)
  failures = 0
  of_the_batch = decoding.batch_settings(values)
  if prompt is None:
    failures = request_files.run(engine.batch(width, **of_the_batch), requests)
  elif values.n:
    for ticket in engine.batch(width, **of_the_batch).submit(
      prompts[0], n=int(values.n), **settings
    ):
      print(json.dumps(as_json(ticket.result())), flush=True)
  else:
    _generate(engine, prompts[0], values, settings | of_the_batch)
  if cache:
    engine.save_prefixes(cache)
  if failures:
    raise FnxError(f"{failures} of {len(lines)} requests failed")


def _read_requests(values: flags.FlagValues) -> list[request_files.Line]:
  if values.requests is None:
    if values["batch"].present and not values.n:
      raise FnxError("--batch needs --requests or --n")
    return []
  if any(values[name].value is not None for name in inputs.PROMPT_FLAGS):
    raise FnxError("--requests takes the place of --prompt, --prompt_file and --tokens")
  if values.n:
    raise FnxError("--n is for one prompt; give each line of --requests a seed of its own")
  if values.image:
    raise FnxError("--image is for one prompt; a line of --requests lists its own as images")
  return request_files.read(values.requests)


def _generate(
  engine: fnx.Engine, prompt: Encoded, values: flags.FlagValues, settings: dict[str, Any]
) -> None:
  if values.json or values.routing or values.logprobs is not None:
    result = engine.generate(prompt, **settings)
    print(json.dumps(as_json(result)), flush=True)
  else:
    result = print_generation(engine, prompt, **settings)
  rows = Counters(**{name: getattr(result, name) for name in vars(Counters())})
  lacks_head = decoding.needs_head(values) and not decoding.can_draft(engine)
  hint = "; to draft, name a head with --draft_head" if lacks_head else ""
  print(
    f"{result.prompt_tokens} prompt tokens ({result.cached_tokens} cached),"
    f" {len(result.tokens)} new ({result.finish_reason})\n"
    f"{describe_rounds(result)}{hint}\n{rows}\n{_describe_experts(result)}"
    f"compile {result.compile_s:.1f} s, prefill {result.prefill_s:.2f} s,"
    f" decode {result.decode_s:.2f} s",
    file=sys.stderr,
  )


def _describe_experts(result: fnx.Generation) -> str:
  """A line, if they are mapped."""
  size = f"expert_bytes={result.expert_bytes}"
  if result.expert_hits or result.expert_misses:
    return f"expert_hits={result.expert_hits} expert_misses={result.expert_misses} {size}\n"
  return f"{size} expert_blocked_s={result.expert_blocked_s:.2f}\n" if result.expert_bytes else ""
