"""Bounds on what all clients hold together, and on how long one may stall while it holds any."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from fnx.serve.bodies import Refusal

_LONGEST_STALLED_UPLOAD_S = 20
_SLOWEST_UPLOAD = 2**14  # bytes a second
_LONGEST_STALLED_DOWNLOAD_S = 60
SMALL_BODY = 2**16


class Allowance:
  """Shared by all requests. Only the event loop uses it."""

  def __init__(self, most: int, fault: str) -> None:
    self._most = most
    self._fault = fault
    self._taken = 0

  def check(self, amount: int, spare: int = 0) -> None:
    """`spare` must remain for others. A request that is alone always fits."""
    if self._taken and self._taken + amount + spare > self._most:
      raise Refusal(self._fault, status=429)

  @contextlib.contextmanager
  def taking(self, amount: int, spare: int = 0) -> Iterator[None]:
    self.check(amount, spare)
    self._taken += amount
    try:
      yield
    finally:
      self._taken -= amount


class Uploads:
  def __init__(self, most_body_bytes: int) -> None:
    self._most = most_body_bytes
    self._for_small_bodies = 256 * SMALL_BODY
    total = 6 * most_body_bytes + self._for_small_bodies
    self._room = Allowance(total, "too many uploads are under way")

  async def read(self, request: Request, held: contextlib.ExitStack) -> bytearray:
    """The body counts as an upload until `held` is closed."""
    too_large = Refusal(f"the body is larger than the limit of {self._most} bytes", status=413)
    if int(request.headers.get("Content-Length", 0)) > self._most:
      raise too_large
    data = bytearray()
    began = time.monotonic()
    chunks = request.stream()
    while True:
      ahead_s = len(data) / _SLOWEST_UPLOAD - (time.monotonic() - began)
      try:
        async with asyncio.timeout(_LONGEST_STALLED_UPLOAD_S + min(ahead_s, 0)):
          chunk = await anext(chunks, b"")
      except TimeoutError:
        raise Refusal("the upload has stalled", status=408) from None
      if not chunk:
        return data
      if len(data) + len(chunk) > self._most:
        raise too_large
      is_large = len(data) + len(chunk) > SMALL_BODY
      held.enter_context(self._room.taking(len(chunk), self._for_small_bodies * is_large))
      data += chunk


class UntilAnswered:
  """Gives each request an exit stack, `state.held`, that closes once its response has been sent."""

  def __init__(self, app: ASGIApp) -> None:
    self._app = app

  async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
    async def send_in_time(message: Any) -> None:
      async with asyncio.timeout(_LONGEST_STALLED_DOWNLOAD_S):
        await send(message)

    async with contextlib.AsyncExitStack() as held:
      scope = {**scope, "state": {**scope.get("state", {}), "held": held}}
      await self._app(scope, receive, send_in_time)
