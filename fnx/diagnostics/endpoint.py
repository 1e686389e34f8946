"""An OpenAI-compatible server's completions, read as token ids and log-probabilities."""

import contextlib
import functools
import http.client
import json
import logging
import math
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fnx.diagnostics.probes import Request
from fnx.diagnostics.samples import Sample
from fnx.errors import FnxError, check_integer, one_line
from fnx.text.tokenizer import Tokenizer
from fnx.validation.json_files import Fields, parse_object, typed

_TIMEOUT_S = 3600  # a long prompt on a slow machine
_MOST_BYTES = 2**28
_LONGEST_UNECHOED = 128
# What is asked beyond the basics, the most first. A server that refuses one gets the next.
_VLLM = {"return_tokens_as_token_ids": True, "ignore_eos": True}
_DIALECTS: tuple[dict[str, Any], ...] = (
  _VLLM | {"echo": True},
  _VLLM,
  {"ignore_eos": True, "echo": True},
  {"ignore_eos": True},
  {"echo": True},
  {},
)


class _Token(Fields):
  """As in a chat's log-probabilities, which llama.cpp gives for completions too, with the `id`."""

  id: int | None = None
  token: str = ""
  bytes: list[int] | None = None
  logprob: float | None = None


class _Position(_Token):
  top_logprobs: list[_Token] = []


class _Logprobs(Fields):
  content: list[_Position] | None = None
  tokens: list[str] = []
  token_logprobs: list[float | None] = []
  top_logprobs: list[dict[str, float | None] | None] | None = None

  def positions(self) -> list[_Position]:
    def position(token: str, logprob: float | None, top: Any) -> _Position:
      alternatives = [_Token(token=x, logprob=p) for x, p in (top or {}).items()]
      return _Position(token=token, logprob=logprob, top_logprobs=alternatives)

    tops = self.top_logprobs or [None] * len(self.tokens)
    return self.content or list(map(position, self.tokens, self.token_logprobs, tops))


class _Choice(Fields):
  logprobs: _Logprobs | None = None


class _Completion(Fields):
  choices: list[_Choice]


class _Model(Fields):
  id: str


class _Models(Fields):
  data: list[_Model]


class _Refused(FnxError):
  """The server does not take a request of this form."""


class Endpoint:
  """A `Server` for the probes. `url` is the API's base, with or without its /v1."""

  def __init__(
    self,
    url: str,
    tokenizer: Tokenizer | None,
    vocabulary: int,
    name: str | None = None,
    api_key: str | None = None,
    top: int = 20,
  ) -> None:
    check_integer("top", top, 1)
    try:
      parts = urllib.parse.urlsplit(url)
    except ValueError as error:
      raise FnxError(f"{url} is no URL: {error}") from error
    if parts.scheme not in ("http", "https") or not parts.hostname:
      raise FnxError(f"the URL must look like http://HOST:PORT/v1, not {url}")
    self._url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
    self._api_key = api_key
    self._tokenizer = tokenizer
    self._vocabulary = vocabulary
    self._basics = {"model": name or self._first_model(), "logprobs": top}
    self._dialect = self._find_dialect()
    self._has_warned = False

  def __call__(self, requests: Sequence[Request]) -> list[Sample]:
    with ThreadPoolExecutor(len(requests)) as pool:
      return list(pool.map(self._sample, requests))

  def _first_model(self) -> str:
    if not (models := typed(_Models, self._call("models"), f"{self._url}/models").data):
      raise FnxError(f"{self._url} serves no model")
    if len(models) > 1:
      raise FnxError(f"{self._url} serves {len(models)} models; name one, such as {models[0].id}")
    return models[0].id

  def _find_dialect(self) -> dict[str, Any]:
    request = Request([1, 2, 3], 1, 0)
    for dialect in _DIALECTS[:-1]:
      with contextlib.suppress(_Refused):
        if len(self._complete(request, dialect)) == 1 + len(request.prompt) * ("echo" in dialect):
          return dialect
    self._complete(request, {})
    return {}

  def _complete(self, request: Request, dialect: dict[str, Any]) -> list[_Position]:
    body = self._basics | request._asdict() | dialect
    choices = typed(_Completion, self._call("completions", body), "the server's reply").choices
    if len(choices) != 1 or not choices[0].logprobs:
      raise _Refused(f"{self._url} does not return log-probabilities")
    return choices[0].logprobs.positions()

  def _sample(self, request: Request) -> Sample:
    # Servers skip their prefix cache for an echo, so only a long prompt asks for one.
    echoes = "echo" in self._dialect and len(request.prompt) > _LONGEST_UNECHOED
    dialect = {name: x for name, x in self._dialect.items() if echoes or name != "echo"}
    positions = self._complete(request, dialect)
    known = request.prompt if echoes else []
    tokens = [] if echoes else list(request.prompt)
    rows = []
    for i, position in enumerate(positions):
      if (token := known[i] if i < len(known) else self._id(position)) is None:
        self._warn_once(f"A reply was cut at {position.token!r}, which names no one token.")
        break
      tokens.append(token)
      named = {self._id(each): each.logprob for each in position.top_logprobs}
      named[token] = position.logprob
      # JSON has no NaN, so servers write null for it.
      rows.append({x: math.nan if p is None else p for x, p in named.items() if x is not None})
    greedy_from = None if request.temperature else len(request.prompt)
    return Sample(tokens, rows[1:] if echoes else rows, greedy_from=greedy_from)

  def _warn_once(self, message: str) -> None:
    if not self._has_warned:
      self._has_warned = True
      logging.getLogger("fnx").warning(message)

  def _id(self, token: _Token) -> int | None:
    if token.id is not None:
      return token.id
    kind, _, number = token.token.partition(":")
    if kind == "token_id" and number.isdecimal():
      return int(number)
    with contextlib.suppress(ValueError):
      if kind == "bytes":
        return self._ids_by_bytes.get(bytes.fromhex(number.replace("\\x", "")))
      return self._ids_by_bytes.get(bytes(token.bytes) if token.bytes else token.token.encode())
    return None

  @functools.cached_property
  def _ids_by_bytes(self) -> dict[bytes, int | None]:
    """None where several tokens are spelt alike."""
    if not self._tokenizer:
      raise FnxError("the server spells its tokens out, and the model has no tokenizer.json")
    ids: dict[bytes, int | None] = {"\ufffd".encode(): None}  # servers write it for broken text
    for token in range(self._vocabulary):
      spelling = self._tokenizer.token_bytes(token)
      ids[spelling] = None if spelling in ids else token
    return ids

  def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
    url = f"{self._url}/{route}"
    request = urllib.request.Request(url, (body and json.dumps(body).encode()) or None)
    request.add_header("Content-Type", "application/json")
    if self._api_key:  # it does not follow a redirect
      request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
    try:
      with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
        return parse_object(response.read(_MOST_BYTES), f"the reply of {url}")
    except urllib.error.HTTPError as error:
      said = " ".join(error.read(500).decode(errors="replace").split())
      kind = _Refused if error.code in (400, 422, 500, 501) else FnxError
      raise kind(f"{url} answered {error.code}: {said}") from error
    except FnxError:
      raise
    except (OSError, ValueError, http.client.HTTPException) as error:
      raise FnxError(f"{url} cannot be reached: {one_line(error)}") from error
