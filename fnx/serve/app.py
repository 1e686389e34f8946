"""The routes, and a request's way from its body to its response."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from fnx.engine import Batch, Delta, Engine
from fnx.errors import FnxError
from fnx.ops import arithmetic
from fnx.serve import access, limits
from fnx.serve.bodies import Chat, Refusal
from fnx.serve.choices import Json, joined
from fnx.serve.options import Options
from fnx.serve.preparing import Prepared, Preparer
from fnx.serve.worker import Job, Worker

_LONGEST_SILENCE_S = 5  # proxies and clients cut a stream that is idle
_PARSED_BYTES = 4  # that a request may keep, for each of its body's
_ERROR_TYPES = {
  401: "authentication_error",
  403: "permission_error",
  429: "rate_limit_error",
  500: "server_error",
}
_ERROR_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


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
  middleware = [Middleware(limits.UntilAnswered)]
  return Starlette(
    routes=routes, middleware=middleware, exception_handlers=handlers, lifespan=server.lifespan
  )


class _Server:
  def __init__(self, engine: Engine, worker: Worker, options: Options) -> None:
    self._preparer = Preparer(engine, options)
    self._worker = worker
    self._fingerprint = f"{engine.backend}, {arithmetic.describe(engine.arithmetic)}"
    self._options = options
    self._card = {"id": options.name, "object": "model", "created": int(time.time())}
    self._card |= {"owned_by": "fnx", "max_model_len": options.context}
    most = options.most_requests
    self._places = limits.Allowance(most, f"the queue is full: at most {most} requests run or wait")
    self._memory = limits.Allowance(options.most_held_bytes, "the queue's prompts fill its memory")
    self._uploads = limits.Uploads(options.most_body_bytes)
    self._light_work = asyncio.Semaphore(2)
    self._heavy_work = asyncio.Semaphore(1)

  @contextlib.asynccontextmanager
  async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
    self._worker.start()
    yield
    await run_in_threadpool(self._worker.stop)

  async def models(self, request: Request) -> Response:
    access.check(request, self._options)
    return _json_response({"object": "list", "data": [self._card]})

  async def model(self, request: Request) -> Response:
    access.check(request, self._options)
    if request.path_params["name"] != self._options.name:
      raise Refusal(f"this server has only the model {self._options.name}", "model", 404)
    return _json_response(self._card)

  async def complete(self, request: Request) -> Response:
    return await self._answer(request, self._preparer.completion, "cmpl", "text_completion")

  async def chat(self, request: Request) -> Response:
    return await self._answer(request, self._preparer.chat, "chatcmpl", "chat.completion")

  async def _answer(
    self, request: Request, prepare: Callable[[bytearray], Prepared], prefix: str, kind: str
  ) -> Response:
    access.check(request, self._options)
    prepared = await self._admit(request, prepare)
    job = Job(prepared.submissions)
    self._worker.add(job)
    request.state.held.push_async_callback(job.end)
    request.state.held.callback(asyncio.create_task(_cancel_on_hanging_up(request, job)).cancel)

    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    head |= {"model": self._options.name, "system_fingerprint": self._fingerprint}
    if prepared.body.stream:
      head["object"] = kind + ".chunk" * kind.startswith("chat")
      events = _events(head, prepared, _deltas(job))
      return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
    held: list[list[Delta]] = [[] for _ in prepared.choices]
    async for news in _deltas(job):
      if news:
        held[news[0]].append(news[1])
    return await run_in_threadpool(_whole_response, head, prepared, held)

  async def _admit(self, request: Request, prepare: Callable[[bytearray], Prepared]) -> Prepared:
    """Large bodies and pictures take turns, so that their cost does not add up."""
    with contextlib.ExitStack() as upload:
      data = await self._uploads.read(request, upload)
      is_heavy = len(data) > limits.SMALL_BODY or b"image_url" in data
      async with self._heavy_work if is_heavy else self._light_work:
        self._places.check(1)
        prepared = await run_in_threadpool(prepare, data)
    held = request.state.held
    held.enter_context(self._places.taking(len(prepared.submissions)))
    held.enter_context(self._memory.taking(prepared.prompt_bytes + _PARSED_BYTES * len(data)))
    return prepared


async def _cancel_on_hanging_up(request: Request, job: Job) -> None:
  while (await request.receive())["type"] != "http.disconnect":
    pass
  job.is_cancelled = True


async def _deltas(job: Job) -> AsyncIterator[tuple[int, Delta] | None]:
  """None stands for a long silence."""
  unfinished = len(job.submissions)
  while unfinished:
    event = None
    with contextlib.suppress(TimeoutError):
      async with asyncio.timeout(_LONGEST_SILENCE_S):
        event = await job.events.get()
    if isinstance(event, Exception):
      raise Refusal(str(event), status=500) from event
    unfinished -= bool(event and event[1].result)
    yield event


async def _events(
  head: Json, prepared: Prepared, deltas: AsyncIterator[tuple[int, Delta] | None]
) -> AsyncIterator[str]:
  def event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"

  only_at_first = _prompt_ids(prepared)
  try:
    async for news in deltas:
      if not news:
        yield ": waiting\n\n"
      elif chunk := prepared.choices[news[0]].chunk(news[1]):
        yield event(head | only_at_first | {"choices": [chunk]})
        only_at_first = {}
    if prepared.body.stream_options.include_usage:
      yield event(head | {"choices": [], "usage": _usage(prepared)})
  except Refusal as error:  # the status has been sent already
    yield event(_error(error)[1])
  yield "data: [DONE]\n\n"


def _whole_response(head: Json, prepared: Prepared, held: list[list[Delta]]) -> Response:
  pairs = zip(prepared.choices, held, strict=True)
  choices = [choice.whole(choice.chunk(joined(deltas)) or {}) for choice, deltas in pairs]
  fields = {"choices": choices, "usage": _usage(prepared)}
  return _json_response(head | _prompt_ids(prepared) | fields)


def _prompt_ids(prepared: Prepared) -> Json:
  """Where vLLM has a chat's. A completion's are in its choices."""
  if isinstance(prepared.body, Chat) and prepared.body.return_token_ids:
    return {"prompt_token_ids": prepared.submissions[0][0].tokens.tolist()}
  return {}


def _usage(prepared: Prepared) -> Json:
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
  return _json_response(content, status, _ERROR_HEADERS.get(status))


def _json_response(content: Json, status: int = 200, headers: Any = None) -> Response:
  return Response(json.dumps(content), status, headers, "application/json")
