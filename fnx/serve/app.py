"""The routes, their limits, and a request's way from its body to its response."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from fnx.engine import Batch, Delta, Engine
from fnx.errors import FnxError
from fnx.images.prompts import Encoded
from fnx.serve import bodies
from fnx.serve.bodies import Chat, Common, Completion, Refusal
from fnx.serve.choices import ChatChoice, Choice, Json, TextChoice, joined
from fnx.serve.worker import ACCEPTED, Job, Worker
from fnx.text.chat import ChatTemplate
from fnx.text.replies import ReplyParser
from fnx.text.turns import Turns

_COMPLETION_TOKENS = 16  # OpenAI's default
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
  name: str
  api_key: str | None
  context: int  # the most tokens of a prompt and its reply
  max_tokens: int  # of a chat that names no limit
  depth: int
  most_requests: int  # running or waiting; each prompt and each of `n` counts
  most_body_bytes: int


@dataclasses.dataclass(frozen=True)
class _Prepared:
  body: Common
  submissions: list[dict[str, Any]]
  choices: list[Choice]


def make_app(engine: Engine, batch: Batch, options: Options) -> Starlette:
  server = _Server(engine, Worker(batch), options)
  routes = [
    Route("/v1/models", server.models),
    Route("/v1/models/{name:path}", server.model),
    Route("/v1/completions", server.complete, methods=["POST"]),
    Route("/v1/chat/completions", server.chat, methods=["POST"]),
  ]
  failures = (FnxError, HTTPException, ClientDisconnect, Exception)
  handlers: Any = dict.fromkeys(failures, lambda _, error: _error_response(error))
  return Starlette(routes=routes, exception_handlers=handlers, lifespan=server.lifespan)


class _Server:
  def __init__(self, engine: Engine, worker: Worker, options: Options) -> None:
    self._engine = engine
    self._worker = worker
    self._options = options
    self._turns = Turns(engine.tokenizer) if engine.tokenizer else None
    self._card = {"id": options.name, "object": "model", "created": int(time.time())}
    self._card |= {"owned_by": "fnx", "max_model_len": options.context}
    self._has_warned_of_a_name = False

  @contextlib.asynccontextmanager
  async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
    self._worker.start()
    yield
    await run_in_threadpool(self._worker.stop)

  async def models(self, request: Request) -> Response:
    self._check_key(request)
    return _json_response({"object": "list", "data": [self._card]})

  async def model(self, request: Request) -> Response:
    self._check_key(request)
    if request.path_params["name"] != self._options.name:
      raise Refusal(f"this server has only the model {self._options.name}", "model", 404)
    return _json_response(self._card)

  async def complete(self, request: Request) -> Response:
    return await self._answer(request, self._prepare_completion, "cmpl", "text_completion")

  async def chat(self, request: Request) -> Response:
    return await self._answer(request, self._prepare_chat, "chatcmpl", "chat.completion")

  async def _answer(
    self, request: Request, prepare: Callable[[bytes], _Prepared], prefix: str, kind: str
  ) -> Response:
    self._check_key(request)
    data = await self._read_body(request)
    self._check_room(1)
    prepared = await run_in_threadpool(prepare, data)  # a long prompt takes a while to encode
    self._check_room(len(prepared.submissions))
    job = Job(prepared.submissions)
    self._worker.add(job)
    watcher = asyncio.create_task(_cancel_on_hanging_up(request, job))
    if (first := await job.events.get()) != ACCEPTED:
      watcher.cancel()
      raise first

    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    head["model"] = self._options.name
    deltas = _deltas(job, watcher)
    if prepared.body.stream:
      head["object"] = kind + ".chunk" * kind.startswith("chat")
      events = _events(head, prepared, deltas)
      return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
    held: list[list[Delta]] = [[] for _ in prepared.choices]
    async for index, delta in deltas:
      held[index].append(delta)
    return await run_in_threadpool(_whole_response, head, prepared, held)

  def _check_key(self, request: Request) -> None:
    scheme, _, sent = request.headers.get("Authorization", "").partition(" ")
    if (key := self._options.api_key) is None:
      return
    if scheme.lower() != "bearer" or not secrets.compare_digest(
      sent.encode("latin-1"), key.encode()
    ):
      raise Refusal("the API key is missing or wrong", status=401)

  async def _read_body(self, request: Request) -> bytes:
    most = self._options.most_body_bytes
    too_large = Refusal(f"the body is larger than the limit of {most} bytes", status=413)
    if int(request.headers.get("Content-Length", 0)) > most:
      raise too_large
    data = bytearray()
    async for chunk in request.stream():
      data += chunk
      if len(data) > most:
        raise too_large
    return bytes(data)

  def _check_room(self, count: int) -> None:
    most = self._options.most_requests
    if self._worker.unfinished + count > most:
      raise Refusal(f"the queue is full: at most {most} requests run or wait", status=429)

  def _check_count(self, count: int) -> None:
    if count > (most := self._options.most_requests):
      raise Refusal(f"it asks for {count} choices, but the queue holds only {most}", status=413)

  def _prepare_completion(self, data: bytes) -> _Prepared:
    body, _ = bodies.parse(Completion, data)
    if body.max_tokens == 0 and not body.echo:
      raise Refusal("max_tokens may be 0 only with echo", "max_tokens")
    self._check_count(len(body.prompts()) * body.n)
    most = _COMPLETION_TOKENS if body.max_tokens is None else max(body.max_tokens, 1)
    own = {"logprobs": body.logprobs, "echo": body.echo and body.logprobs is not None}
    prepared = _Prepared(body, [], [])
    for given in body.prompts():
      prompt = self._encode(given)
      for seed in body.seeds():
        prepared.submissions.append(self._submission(body, prompt, most, seed) | own)
        index = len(prepared.choices)
        tokenizer = self._engine.tokenizer
        prepared.choices.append(
          TextChoice(index, seed, body, tokenizer, prompt.tokens.tolist(), given)
        )
    return prepared

  def _prepare_chat(self, data: bytes) -> _Prepared:
    body, raw = bodies.parse(Chat, data)
    self._check_count(body.n)
    if body.top_logprobs and not body.logprobs:
      raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
    options = bodies.template_options(body, raw)
    for name in ChatTemplate(self._engine.weights.files, options).unread_options:
      raise Refusal(f"{name}: this model's chat template does not read it", name)
    prompt = self._encode(bodies.messages_for_a_template(raw), template_options=options)
    tokenizer = self._engine.tokenizer
    assert tokenizer and self._turns
    limits = body.max_completion_tokens, body.max_tokens, self._options.max_tokens
    most = next(limit for limit in limits if limit is not None)
    own = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
    prepared = _Prepared(body, [], [])
    for index, seed in enumerate(body.seeds()):
      tools = raw["tools"] if "tools" in raw and body.tool_choice != "none" else ()
      parser = ReplyParser(tokenizer, self._turns.is_thinking(prompt.tokens), tools)
      prepared.submissions.append(self._submission(body, prompt, most, seed) | own)
      prepared.choices.append(ChatChoice(index, seed, body, tokenizer, parser))
    return prepared

  def _encode(self, prompt: Any, **options: Any) -> Encoded:
    """Here, and not on the batch's thread, since decoding an image takes a while."""
    return self._engine._validator.encode(prompt, **options)

  def _submission(self, body: Common, prompt: Encoded, most: int, seed: int) -> dict[str, Any]:
    options = self._options
    if len(prompt) > options.context:
      raise Refusal(f"the prompt has {len(prompt)} tokens, past the limit of {options.context}")
    if body.model not in (None, options.name) and not self._has_warned_of_a_name:
      self._has_warned_of_a_name = True
      log = logging.getLogger("fnx")
      log.warning("A client asked for the model %.80r; %s answers all.", body.model, options.name)
    room = options.context - len(prompt) + 1  # the last token is not fed
    chosen = {"prompt": prompt, "max_tokens": min(most, room), "depth": options.depth, "seed": seed}
    return body.settings() | chosen


async def _cancel_on_hanging_up(request: Request, job: Job) -> None:
  while (await request.receive())["type"] != "http.disconnect":
    pass
  job.is_cancelled = True


async def _deltas(job: Job, watcher: asyncio.Task[None]) -> AsyncIterator[tuple[int, Delta]]:
  unfinished = len(job.submissions)
  try:
    while unfinished:
      if isinstance(event := await job.events.get(), Exception):
        raise Refusal(str(event), status=500) from event
      unfinished -= event[1].result is not None
      yield event
  finally:
    job.is_cancelled = True
    watcher.cancel()


async def _events(
  head: Json, prepared: _Prepared, deltas: AsyncIterator[tuple[int, Delta]]
) -> AsyncIterator[str]:
  def event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"

  try:
    async for index, delta in deltas:
      if chunk := prepared.choices[index].chunk(delta):
        yield event(head | {"choices": [chunk]})
    if prepared.body.stream_options.include_usage:
      yield event(head | {"choices": [], "usage": _usage(prepared)})
  except Refusal as error:  # the status has been sent already
    yield event(_error(error)[1])
  yield "data: [DONE]\n\n"


def _whole_response(head: Json, prepared: _Prepared, held: list[list[Delta]]) -> Response:
  pairs = zip(prepared.choices, held, strict=True)
  choices = [choice.whole(choice.chunk(joined(deltas)) or {}) for choice, deltas in pairs]
  return _json_response(head | {"choices": choices, "usage": _usage(prepared)})


def _usage(prepared: _Prepared) -> Json:
  """A prompt counts once, however many choices continue it."""
  firsts = [choice.result for choice in prepared.choices[:: prepared.body.n] if choice.result]
  prompt = sum(result.prompt_tokens for result in firsts)
  completion = sum(choice.completion_tokens for choice in prepared.choices)
  return {
    "prompt_tokens": prompt,
    "completion_tokens": completion,
    "total_tokens": prompt + completion,
    "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in firsts)},
  }


def _error(error: Exception) -> tuple[int, Json]:
  if isinstance(error, HTTPException):
    error = Refusal(error.detail, status=error.status_code)
  elif not isinstance(error, Refusal):
    is_the_clients = isinstance(error, FnxError | ClientDisconnect)
    error = Refusal(str(error)) if is_the_clients else Refusal("the server failed", status=500)
  kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
  fields = {"message": str(error), "type": kind, "param": error.param, "code": None}
  return error.status, {"error": fields}


def _error_response(error: Exception) -> Response:
  status, content = _error(error)
  return _json_response(content, status, {"Retry-After": "1"} if status == 429 else None)


def _json_response(content: Json, status: int = 200, headers: Any = None) -> Response:
  return Response(json.dumps(content), status, headers, "application/json")
