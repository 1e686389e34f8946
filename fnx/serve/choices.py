"""One choice of a response, in OpenAI's shapes. A whole reply is its deltas put together."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnx.engine import Delta, Generation
from fnx.serve.bodies import Chat, Common, Completion
from fnx.text.replies import ReplyParser
from fnx.text.streaming import ReplyText
from fnx.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice:
  def __init__(self, index: int, seed: int, body: Common, tokenizer: Tokenizer | None) -> None:
    self._index = index
    self._seed = seed
    self._body = body
    self._tokenizer = tokenizer
    self.result: Generation | None = None
    self.completion_tokens = 0

  def chunk(self, delta: Delta) -> Json | None:
    """None while there is nothing to send yet."""
    raise NotImplementedError

  def whole(self, chunk: Json) -> Json:
    """From the one chunk of a reply that came as one delta."""
    return chunk

  def _framed(self, delta: Delta, fields: Json, finish_reason: str | None = None) -> Json:
    self.result = delta.result
    self.completion_tokens += len(delta.tokens)
    chunk = {"index": self._index, **fields, "finish_reason": None}
    if self._body.return_token_ids:
      chunk["token_ids"] = delta.tokens
    if delta.result:
      chunk.update(finish_reason=finish_reason or delta.result.finish_reason, seed=self._seed)
    return chunk

  def _bytes(self, token: int) -> bytes:
    return self._tokenizer.token_bytes(token) if self._tokenizer else b""

  def _label(self, token: int) -> str:
    data = self._bytes(token)
    if self._body.return_tokens_as_token_ids or not data:
      return f"token_id:{token}"
    try:
      return data.decode()
    except UnicodeDecodeError:
      return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class TextChoice(Choice):
  def __init__(
    self,
    index: int,
    seed: int,
    body: Completion,
    tokenizer: Tokenizer | None,
    prompt: np.ndarray,
    spelt: str | None,
  ) -> None:
    super().__init__(index, seed, body, tokenizer)
    self._has_logprobs = body.logprobs is not None
    self._prompt = prompt
    self._echoes = body.echo
    self._is_first = True
    self._spelt = spelt
    self._offset = 0
    self._held: list[Delta] = []

  def chunk(self, delta: Delta) -> Json | None:
    if self._body.max_tokens == 0:  # only the echo is wanted
      delta = Delta([], [], [], [], delta.result)
    self._held.append(delta)
    echoes = self._echoes and self._is_first
    if echoes and self._has_logprobs and not delta.result:
      return None  # the prompt's log-probabilities come with the result
    delta = joined(self._held)
    self._held = []
    shown = joined([self._echo(delta.result), delta]) if echoes else delta
    fields: Json = {"text": shown.text}
    fields["logprobs"] = self._logprobs(shown) if self._has_logprobs else None
    if self._is_first and self._body.return_token_ids:
      fields["prompt_token_ids"] = self._prompt.tolist()
    self._is_first = False
    return self._framed(delta, fields, "length" if self._body.max_tokens == 0 else None)

  def _echo(self, result: Generation | None) -> Delta:
    tokens = self._prompt.tolist()
    pieces = [""] * len(tokens)
    if self._tokenizer:
      text = ReplyText(self._tokenizer, ())
      text.finish(tokens)
      specials = (self._bytes(x).decode(errors="ignore") for x in tokens)
      is_special = (not self._tokenizer.decode([x]) for x in tokens)
      pieces = [a + b * flag for a, b, flag in zip(text.pieces, specials, is_special, strict=True)]
    if self._spelt and "".join(pieces) != self._spelt:  # it was normalised
      pieces = _cut_like(self._spelt, pieces)
    first: list[Any] = [None]
    if not (result and self._has_logprobs):
      return Delta(tokens, pieces, None, None, None)
    logprobs = first + (result.prompt_logprobs or [])
    return Delta(tokens, pieces, logprobs, first + (result.prompt_top_logprobs or []), None)

  def _logprobs(self, delta: Delta) -> Json:
    offsets = []
    for piece in delta.pieces:
      offsets.append(self._offset)
      self._offset += len(piece)
    tops: list[Json | None] = []
    for token, own, top in zip(
      delta.tokens, delta.logprobs or (), delta.top_logprobs or (), strict=True
    ):
      tops.append(None if own is None else {self._label(x): p for x, p in [*top, (token, own)]})
    return {
      "tokens": list(map(self._label, delta.tokens)),
      "token_logprobs": delta.logprobs,
      "top_logprobs": tops,
      "text_offset": offsets,
    }


class ChatChoice(Choice):
  def __init__(self, index: int, seed: int, body: Chat, tokenizer: Tokenizer, parser: ReplyParser):
    super().__init__(index, seed, body, tokenizer)
    self._parser = parser
    self._includes_reasoning = body.include_reasoning
    self._most_calls = None if body.parallel_tool_calls else 1
    self._calls = 0

  def chunk(self, delta: Delta) -> Json:
    has_ended = bool(delta.result and delta.result.finish_reason == "stop")
    parts = self._parser.feed(delta.tokens, delta.pieces, bool(delta.result), is_cut=not has_ended)
    said: Json = {} if self.completion_tokens else {"role": "assistant", "content": ""}
    if parts.reasoning and self._includes_reasoning:
      said["reasoning"] = said["reasoning_content"] = parts.reasoning  # clients read either
    if parts.content:
      said["content"] = parts.content
    for call in parts.calls[: self._most_calls]:
      function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
      listed = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
      said.setdefault("tool_calls", []).append({"index": self._calls, **listed})
      self._calls += 1
    fields = {"delta": said, "logprobs": self._logprobs(delta)}
    return self._framed(delta, fields, "tool_calls" if self._calls and has_ended else None)

  def whole(self, chunk: Json) -> Json:
    message = chunk.pop("delta")
    for call in message.get("tool_calls", ()):
      del call["index"]
      message["content"] = message["content"] or None
    return chunk | {"message": message}

  def _logprobs(self, delta: Delta) -> Json | None:
    def entry(token: int, logprob: float) -> Json:
      return {"token": self._label(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    if delta.logprobs is None or delta.top_logprobs is None:
      return None
    rows = zip(delta.tokens, delta.logprobs, delta.top_logprobs, strict=True)
    content = [entry(x, own) | {"top_logprobs": [entry(*y) for y in top]} for x, own, top in rows]
    return {"content": content}


def joined(deltas: Sequence[Delta]) -> Delta:
  def of_all(field: str) -> Any:
    parts = [getattr(delta, field) for delta in deltas]
    return None if None in parts else [item for part in parts for item in part]

  lists = map(of_all, ("tokens", "pieces", "logprobs", "top_logprobs"))
  return Delta(*lists, result=deltas[-1].result)  # type: ignore[misc]


def _cut_like(text: str, pieces: list[str]) -> list[str]:
  """Into pieces of those lengths. The last takes the rest."""
  cut = []
  for piece in pieces[:-1]:
    cut.append(text[: len(piece)])
    text = text[len(piece) :]
  return [*cut, text]
