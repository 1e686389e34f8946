"""fnx as a model of lm-evaluation-harness. It needs the `eval` extra.

`python -m fnx.evaluation` is the harness's own command line, with `--model fnx` added.
"""

import json
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401 (a registry that is not empty would never load the others)
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from tqdm import tqdm

import fnx
from fnx.errors import FnxError, check_integer
from fnx.storage import digests
from fnx.text.chat import ChatTemplate
from fnx.text.settings import chat_templates, named_tokens

_NEW_TOKENS = 256  # the harness's default
_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens")


@register_model("fnx")
class FnxLM(TemplateLM):
  """`pretrained` is an engine, or what `fnx.load` takes together with `options`.

  `max_length` cuts long contexts at the left. `template_options` go to the chat template.
  """

  def __init__(
    self,
    pretrained: Any = None,
    batch_size: int | str | None = None,
    max_length: int | None = None,
    template_options: dict[str, Any] | None = None,
    max_batch_size: int | None = None,
    device: str | None = None,  # the harness always passes one; JAX chooses its own
    **options: Any,
  ) -> None:
    super().__init__()
    is_loaded = isinstance(pretrained, fnx.Engine)
    if is_loaded and options:
      raise FnxError(f"give {min(options)} to fnx.load, since the engine is loaded already")
    self.engine = pretrained if is_loaded else fnx.load(pretrained, **options)
    if not self.engine.tokenizer:
      raise FnxError("this checkpoint has no tokenizer.json, which the harness needs")
    self._tokenizer = self.engine.tokenizer
    self._width = int(str(batch_size)) if str(batch_size).isdecimal() else max_batch_size or 8
    self._template_options = template_options or {}
    self.max_length = self.engine.config.context_limit - 1 if max_length is None else max_length
    check_integer("max_length", self.max_length, 1, self.engine.config.context_limit)

  @property
  def eot_token_id(self) -> int:
    spelling = named_tokens(self.engine.weights.files).get("eos_token")
    id_ = self._tokenizer.id_of(spelling) if spelling else None
    return self.engine.config.eos_token_id if id_ is None else id_

  @property
  def prefix_token_id(self) -> int:
    spelling = named_tokens(self.engine.weights.files).get("bos_token")
    id_ = self._tokenizer.id_of(spelling) if spelling else None
    return self.eot_token_id if id_ is None else id_

  @property
  def tokenizer_name(self) -> str:
    """The harness files cached prompts under it."""
    chat = json.dumps([self.chat_template(True), self._template_options]).encode()
    return "fnx-" + digests.of_parts([self.engine.weights.files["tokenizer.json"], chat])[:16]

  def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
    return self._tokenizer.encode(string)

  def chat_template(self, chat_template: bool | str = False) -> str | None:
    name = chat_template if isinstance(chat_template, str) else "default"
    return chat_templates(self.engine.weights.files).get(name) if chat_template else None

  def apply_chat_template(
    self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
  ) -> str:
    options = self._template_options | {"continue_final_message": not add_generation_prompt}
    return ChatTemplate(self.engine.weights.files, options).render(chat_history)

  def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
    """Each request is a key for the harness's cache, a context and its continuation."""
    longest = min(self.max_length + 1, self.engine.config.context_limit)
    sequences = [(context + continuation)[-longest:] for _, context, continuation in requests]
    scored = self.engine.logprobs(sequences, top=1, width=self._width)
    answers = []
    for (key, _context, continuation), scores in zip(requests, scored, strict=True):
      if (start := len(scores.logprobs) - len(continuation)) < 0:
        raise FnxError(f"a continuation of {len(continuation)} tokens is past max_length")
      likeliest = [top[0][0] for top in scores.top_logprobs[start:]]
      answers.append((sum(scores.logprobs[start:]), likeliest == continuation))
      if key is not None:
        self.cache_hook.add_partial("loglikelihood", key, answers[-1])
    return answers

  def loglikelihood_rolling(self, requests: Sequence[Instance], **_: Any) -> list[float]:
    length = min(self.max_length, self.engine.config.context_limit - 1)
    windows = [
      (i, utils.make_disjoint_window(window))
      for i, request in enumerate(requests)
      for window in utils.get_rolling_token_windows(
        self.tok_encode(request.args[0]), self.prefix_token_id, length, context_len=1
      )
    ]
    totals = [0.0] * len(requests)
    answers = self._loglikelihood_tokens([(None, *window) for _i, window in windows])
    for (i, _window), (logprob, _is_greedy) in zip(windows, answers, strict=True):
      totals[i] += logprob
    return totals

  def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
    batch = self.engine.batch(self._width)
    tickets = [batch.submit(**self._submission(i, *x.args)) for i, x in enumerate(requests)]
    texts = []
    for request, ticket in zip(
      requests, tqdm(tickets, "generating", disable=disable_tqdm), strict=True
    ):
      texts.append(ticket.result().text or "")
      self.cache_hook.add_partial("generate_until", request.args, texts[-1])
    return texts

  def _submission(self, seed: int, context: str, given: dict[str, Any]) -> dict[str, Any]:
    """As in the harness's other back ends, decoding is greedy unless a task says otherwise."""
    settings = {"seed": seed, **given}
    until = settings.pop("until", None) or []
    limits = [settings.pop(name) for name in _LIMITS if name in settings]
    most = int(limits[0]) if limits else _NEW_TOKENS
    if most >= self.max_length:
      raise FnxError(f"a reply of {most} tokens leaves no room in max_length, {self.max_length}")
    is_sampled = settings.pop("do_sample", None)
    temperature = settings.pop("temperature", 1.0 if is_sampled else 0.0)
    return settings | {
      "prompt": self.tok_encode(context)[most - self.max_length :] or [self.prefix_token_id],
      "max_tokens": most,
      "temperature": 0.0 if is_sampled is False else temperature,
      "stop": [stop for stop in ([until] if isinstance(until, str) else until) if stop],
    }


if __name__ == "__main__":
  from lm_eval.__main__ import cli_evaluate

  cli_evaluate()
