"""From the arguments that the harness gives its vLLM model to fnx's."""

from typing import Any

from fnx.errors import FnxError

# These concern memory, speed or code that fnx never runs, and change no score.
_WITHOUT_EFFECT = (
  *("device", "trust_remote_code", "tokenizer_mode", "max_lora_rank", "data_parallel_size"),
  *("gpu_memory_utilization", "swap_space", "enforce_eager", "max_num_batched_tokens"),
  *("enable_prefix_caching", "enable_chunked_prefill", "enable_expert_parallel"),
  *("disable_log_stats", "disable_custom_all_reduce", "distributed_executor_backend"),
  *("language_model_only", "limit_mm_per_prompt", "pipeline_parallel_size"),
)
# fnx lacks these features, so it takes them only at the values that turn them off.
_OFF_IN_A_MODEL = {"quantization": None, "tokenizer_revision": None, "kv_cache_dtype": "auto"}
_OFF_IN_A_TASK = {
  "num_beams": 1,
  "n": 1,
  "best_of": 1,
  "num_return_sequences": 1,
  "min_tokens": 0,
  "min_new_tokens": 0,
  "include_stop_str_in_output": False,
  "spaces_between_special_tokens": False,
}
_LIMITS = "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"


def for_loading(pretrained: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
  """The source and the keywords for `fnx.load`."""
  options = _without(_OFF_IN_A_MODEL, {x: given[x] for x in given if x not in _WITHOUT_EFFECT})
  if options.pop("tokenizer", pretrained) != pretrained:
    raise FnxError("tokenizer cannot be another's: fnx uses the checkpoint's own")
  if options.get("dtype") == "auto":
    del options["dtype"]
  if adapter := options.pop("lora_local_path", None):
    options["adapter"] = adapter
  if (devices := int(options.pop("tensor_parallel_size", 1))) > 1:
    options["mesh"] = devices
  if (revision := options.pop("revision", "main")) != "main":
    pretrained = f"{pretrained}@{revision}"
  return pretrained, options


def for_a_request(given: dict[str, Any], usual_limit: int) -> dict[str, Any]:
  """As in the harness's other back ends, decoding is greedy unless a task says otherwise."""
  settings = _without(_OFF_IN_A_TASK, given)
  limits = [settings.pop(name) for name in _LIMITS if name in settings]
  is_sampled = settings.pop("do_sample", None)
  temperature = float(settings.pop("temperature", 1.0 if is_sampled else 0.0))
  stops = [settings.pop(name, []) for name in ("until", "stop")]
  if settings.get("top_k") == -1:
    settings["top_k"] = 0
  if (budget := settings.pop("thinking_token_budget", -1)) >= 0:
    settings["thinking_budget"] = budget
  return settings | {
    "max_tokens": int([*limits, usual_limit][0]),
    "temperature": 0.0 if is_sampled is False else temperature,
    "stop": [x for each in stops for x in ([each] if isinstance(each, str) else each) if x],
  }


def _without(off: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
  """None means absent."""
  given = {name: value for name, value in given.items() if value is not None}
  for name in off.keys() & given.keys():
    if (value := given.pop(name)) != off[name]:
      raise FnxError(f"fnx does not apply {name}={value!r}")
  return given
