"""Answer OpenAI's completions and chat API over HTTP."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import socket
import sys

from absl import flags

from fnx.cli import decoding, inputs
from fnx.errors import FnxError
from fnx.serve.options import Options


def define_flags(values: flags.FlagValues) -> None:
  inputs.define_engine_flags(values)
  inputs.define_chunk_flag(values)
  inputs.define_context_flag(values)
  decoding.define_speed_flags(values)
  flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.", values)
  flags.DEFINE_integer("port", 8000, "0 takes any that is free.", 0, 65535, values)
  flags.DEFINE_string("api_key", None, "Clients must send it; else $FNX_API_KEY, if set.", values)
  flags.DEFINE_string("name", None, "The model's id in replies; else that of its file.", values)
  flags.DEFINE_integer("batch", 8, "Requests that decode at once.", 1, None, values)
  flags.DEFINE_integer("max_queue", 256, "More may wait; past that, 429.", 0, None, values)
  flags.DEFINE_integer("max_body_mib", 16, "The largest request; past that, 413.", 1, None, values)
  flags.DEFINE_integer("max_megapixels", 50, "Of one request's images; then 400.", 1, None, values)
  flags.DEFINE_integer("max_held_mib", 1024, "Of all requests' prompts; then 429.", 1, None, values)
  flags.DEFINE_list("allowed_hosts", [], "More names for Host and Origin, without a key.", values)
  flags.DEFINE_integer("max_tokens", 4096, "Of a chat that names no limit.", 1, None, values)


def run(values: flags.FlagValues) -> None:
  if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
    raise FnxError("serving needs the `serve` extra: pip install '/path/to/clone[serve]'")
  import uvicorn

  from fnx.serve.app import make_app

  key = os.environ.get("FNX_API_KEY") if values.api_key is None else values.api_key
  if key == "":
    raise FnxError("the API key is empty; give one, or none at all")
  with _bound(values.host, values.port) as listener:  # before loading, which can take minutes
    address, port = listener.getsockname()[:2]
    log = logging.getLogger("fnx")
    if not (key or ipaddress.ip_address(address).is_loopback):
      log.warning("Anyone who can reach %s can use this server; --api_key limits that.", address)
    checkpoint = inputs.open_for_a_run(values, decoding.needs_head(values))
    context = inputs.context(values, checkpoint)
    prefixes = decoding.prefix_settings(values)
    engine = inputs.load_engine(values, checkpoint, context, values.batch, **prefixes)
    options = Options(
      name=values.name or checkpoint.found.path.name.removesuffix(".gguf"),
      api_key=key,
      context=context,
      max_tokens=values.max_tokens,
      depth=values.depth,
      most_requests=values.batch + values.max_queue,
      most_body_bytes=values.max_body_mib * 2**20,
      most_pixels=values.max_megapixels * 10**6,
      most_held_bytes=values.max_held_mib * 2**20,
      hosts=(values.host, *values.allowed_hosts),
    )
    batch = engine.batch(values.batch, **decoding.batch_settings(values))
    batch.prepare(values.depth, context)
    app = make_app(engine, batch, options)
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
    listener.listen(config.backlog)
    host = f"[{address}]" if ":" in address else address
    print(f"Serving {options.name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
      uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
  listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
  try:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.bind((host, port))
  except OSError as error:
    listener.close()
    raise FnxError(f"cannot listen on {host}:{port}: {error.strerror}") from error
  return listener
