"""fnx as a model of lm-evaluation-harness. It needs the `eval` extra.

`python -m fnx.evaluation` is the harness's own command line, with `--model fnx` added.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import lm_eval.models  # noqa: F401 (a registry that is not empty would never load the others)
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from tqdm import tqdm

import fnx
from fnx import evaluation_arguments as arguments
from fnx.engine import Batch
from fnx.errors import FnxError, check_choice, check_integer
from fnx.storage import digests
from fnx.text.chat import ChatTemplate
from fnx.text.settings import chat_templates, named_tokens


@register_model("fnx")
class FnxLM(TemplateLM):
  """`pretrained` is an engine, or what `fnx.load` takes together with `options`.

  `max_length` cuts long contexts. `template_options` go to the chat template. The other keywords
  mean what they do in the harness's vLLM model.
  """

  def __init__(
    self,
    pretrained: Any = None,
    batch_size: int | str | None = None,
    max_length: int | None = None,
    template_options: dict[str, Any] | None = None,
    max_batch_size: int | None = None,
    *,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    max_gen_toks: int = 256,
    truncation_side: str = "left",
    seed: int = 0,
    add_bos_token: bool | None = None,
    prefix_token_id: int | None = None,
    chat_template_args: dict[str, Any] | None = None,
    enable_thinking: bool | None = None,
    think_end_token: str | int | None = None,
    **options: Any,
  ) -> None:
    super().__init__()
    check_choice("truncation_side", truncation_side, ("left", "middle", "right"))
    if enable_thinking and think_end_token is None:
      raise FnxError("enable_thinking needs think_end_token, or the thinking would be scored")
    if max_length is not None and max_model_len not in (None, max_length):
      raise FnxError("max_length and max_model_len differ")
    source, options = arguments.for_loading(pretrained, options)
    is_loaded = isinstance(pretrained, fnx.Engine)
    if is_loaded and options:
      raise FnxError(f"give {min(options)} to fnx.load, since the engine is loaded already")
    self.engine = pretrained if is_loaded else fnx.load(source, **options)
    if not self.engine.tokenizer:
      raise FnxError("this checkpoint has no tokenizer.json, which the harness needs")
    self._tokenizer = self.engine.tokenizer
    is_fixed = str(batch_size).isdecimal()
    self._width = int(str(batch_size)) if is_fixed else max_num_seqs or max_batch_size or 8
    self._template_options = (chat_template_args or {}) | (template_options or {})
    if enable_thinking is not None:
      self._template_options["enable_thinking"] = enable_thinking
    limits = max_length, max_model_len, self.engine.config.context_limit - 1
    self.max_length = next(limit for limit in limits if limit is not None)
    check_integer("max_length", self.max_length, 1, self.engine.config.context_limit)
    self.max_gen_toks = max_gen_toks
    self._truncation_side = truncation_side
    self._seed = int(seed)
    self._prefix_token_id = prefix_token_id
    bos = self._named("bos_token")
    self._opening = [bos] if add_bos_token and bos is not None else []
    if isinstance(think_end_token, int):
      think_end_token = self._spelling([think_end_token])
    self._think_end = think_end_token

  def _named(self, token: str) -> int | None:
    spelling = named_tokens(self.engine.weights.files).get(token)
    return self._tokenizer.id_of(spelling) if spelling else None

  def _spelling(self, tokens: list[int]) -> str:
    """Special tokens included."""
    return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")

  @property
  def eot_token_id(self) -> int:
    id_ = self._named("eos_token")
    return self.engine.config.eos_token_id if id_ is None else id_

  @property
  def prefix_token_id(self) -> int:
    ids = self._prefix_token_id, self._named("bos_token"), self.eot_token_id
    return next(id_ for id_ in ids if id_ is not None)

  @property
  def tokenizer_name(self) -> str:
    """The harness files cached prompts under it."""
    chat = json.dumps([self.chat_template(True), self._template_options]).encode()
    return "fnx-" + digests.of_parts([self.engine.weights.files["tokenizer.json"], chat])[:16]

  def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
    ids = self._tokenizer.encode(string)
    is_bare = add_special_tokens is False or ids[:1] == self._opening
    return ids if is_bare else self._opening + ids

  def chat_template(self, chat_template: bool | str = False) -> str | None:
    name = chat_template if isinstance(chat_template, str) else "default"
    return chat_templates(self.engine.weights.files).get(name) if chat_template else None

  def apply_chat_template(
    self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
  ) -> str:
    options = self._template_options | {"continue_final_message": not add_generation_prompt}
    template = ChatTemplate(self.engine.weights.files, options)
    template.refuse_what_it_drops(chat_history, has_images=False)
    return template.render(chat_history)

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
    answers = [self._submit(batch, self._seed + i, *x.args) for i, x in enumerate(requests)]
    texts = []
    waiting = tqdm(answers, "generating", disable=disable_tqdm)
    for request, answer in zip(requests, waiting, strict=True):
      texts.append(answer())
      self.cache_hook.add_partial("generate_until", request.args, texts[-1])
    return texts

  def _submit(
    self, batch: Batch, seed: int, context: str, given: dict[str, Any]
  ) -> Callable[[], str]:
    """Returns a function that waits for the answer."""
    settings = arguments.for_a_request({"seed": seed} | given, self.max_gen_toks)
    shows_special = not settings.pop("skip_special_tokens", True)
    usual_ends = self.engine.validator.defaults.stop_tokens * (not settings.pop("ignore_eos", 0))
    ends = settings.setdefault("stop_tokens", [*usual_ends, *settings.pop("stop_token_ids", [])])
    stops = settings["stop"]
    if self._think_end:  # thinking is full of blank lines, so only special tokens end it early
      settings["stop"] = [stop for stop in stops if self._is_special(stop)]
    ticket = batch.submit(self._prompt(context, settings["max_tokens"]), **settings)

    def answer() -> str:
      result = ticket.result()
      tokens = result.tokens[: -1 if result.tokens[-1] in ends else None]
      if self._think_end and self._is_special(self._think_end):  # the text would lack it
        mark = self._tokenizer.id_of(self._think_end)
        tokens = tokens[max((i + 1 for i, x in enumerate(tokens) if x == mark), default=0) :]
      text = self._spelling(tokens) if shows_special else self._tokenizer.decode(tokens)
      text = text.split(self._think_end)[-1].lstrip() if self._think_end else text
      return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]

    return answer

  def _is_special(self, text: str) -> bool:
    return (id_ := self._tokenizer.id_of(text)) is not None and not self._tokenizer.decode([id_])

  def _prompt(self, context: str, new_tokens: int) -> list[int]:
    if (room := self.max_length - new_tokens) < 1:
      raise FnxError(
        f"a reply of {new_tokens} tokens leaves no room in max_length, {self.max_length}"
      )
    ids = self.tok_encode(context) or [self.prefix_token_id]
    head = {"left": 0, "middle": room // 2, "right": room}[self._truncation_side]
    return ids if len(ids) <= room else ids[:head] + ids[len(ids) - room + head :]


if __name__ == "__main__":
  from lm_eval.__main__ import cli_evaluate

  cli_evaluate()
