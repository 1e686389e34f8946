"""Who may use the server.

Without a key, any page in the operator's browser could: from its own origin, or under a name of
its own that it has pointed at this address.
"""

import contextlib
import ipaddress
import secrets
import socket
import urllib.parse

from starlette.requests import Request

from fnx.serve.bodies import Refusal
from fnx.serve.options import Options


def check(request: Request, options: Options) -> None:
  if options.api_key is None:
    _check_host_and_origin(request, {name.lower() for name in options.hosts})
    return
  scheme, _, sent = request.headers.get("Authorization", "").partition(" ")
  is_right = secrets.compare_digest(sent.encode("latin-1"), options.api_key.encode())
  if scheme.lower() != "bearer" or not is_right:
    raise Refusal("the API key is missing or wrong", status=401)


def _check_host_and_origin(request: Request, allowed: set[str]) -> None:
  def is_ours(name: str) -> bool:
    return _is_loopback(name) or name in (*allowed, socket.gethostname().lower())

  host = _name_in("//" + request.headers.get("Host", "localhost"))
  # Behind a forwarded port any address may be ours. Only a name can be pointed here by a stranger.
  is_forwarded = _address(host) and not _is_loopback(request.scope["server"][0])
  if not (is_ours(host) or is_forwarded):
    raise _foreign("Host", host)
  origin = request.headers.get("Origin")
  if origin is not None and not is_ours(_name_in(origin)):
    raise _foreign("Origin", origin)


def _foreign(header: str, value: str) -> Refusal:
  advice = "--allowed_hosts or --api_key would admit it"
  return Refusal(f"a server without a key refuses the {header} {value!r:.80}; {advice}", status=403)


def _name_in(url: str) -> str:
  with contextlib.suppress(ValueError):
    return urllib.parse.urlsplit(url).hostname or ""
  return ""


def _is_loopback(name: str) -> bool:
  if address := _address(name):
    return address.is_loopback or address.is_unspecified
  return name == "localhost" or name.endswith(".localhost")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
  with contextlib.suppress(ValueError):
    return ipaddress.ip_address(name)
  return None
