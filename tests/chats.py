"""A tiny model with a byte tokenizer and a template like the published one, and chats for it."""

import contextlib
import dataclasses
import functools
import json
import socket
import threading

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import fnx
from fnx.engine.request import Request
from fnx.weights import random_weights
from tests.support import FIXTURES, tiny

WEATHER = {
  "type": "function",
  "function": {
    "name": "weather",
    "description": "Für <b>heute</b> & morgen",
    "parameters": {
      "type": "object",
      "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}, "at": {}},
    },
  },
}
ARGUMENTS = {"zip": "10115", "days": 2, "at": {"z": [1, None], "a": "é"}}
QUESTION = [{"role": "user", "content": "Is it cold?"}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CONVERSATION = [
  {"role": "system", "content": "Be brief."},
  *QUESTION,
  {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [CALL]},
  {"role": "tool", "content": "3 °C"},
  {"role": "assistant", "content": "Yes. ", "thinking": "Three."},
  {"role": "user", "content": [{"type": "text", "text": "Th"}, {"type": "text", "text": "anks"}]},
]


@functools.cache
def chat_files():
  letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
  tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(letters)}, [("Ċ", "Ċ")]))
  tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
  tokenizer.decoder = decoders.ByteLevel()
  tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
  marks = ("<think>", "</think>", "<tool_call>", "</tool_call>")
  tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in marks])
  settings = {"eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
  return {
    "tokenizer.json": tokenizer.to_str().encode(),
    "tokenizer_config.json": json.dumps(settings).encode(),
    "chat_template.jinja": (FIXTURES / "chat_template.jinja").read_bytes(),
  }


@functools.cache
def chat_engine():
  config = tiny(
    vocab_size=263, eos_token_id=258, layer_types=("linear_attention",), max_position_embeddings=999
  )
  weights = dataclasses.replace(random_weights(config, dtype="float32"), files=chat_files())
  return fnx.Engine(weights, prefix_budget=2**30)


@contextlib.contextmanager
def reciting(text):
  """The random model's tokens are replaced on the host."""
  engine, record = chat_engine(), Request.record_tokens
  script = engine.tokenizer.encode(f"{text}<|im_end|>")

  def scripted(request, drawn, row):
    tokens = drawn.emitted.tokens.copy()
    tokens[row, 0] = script[len(request.tokens)]
    one_each = drawn.emitted.replace(tokens=tokens, count=drawn.emitted.count.clip(1, 1))
    record(request, drawn._replace(emitted=one_each), row)

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(Request, "record_tokens", scripted)
    patch.setattr(engine.prefixes, "budget", 0)
    yield


@contextlib.contextmanager
def serving(engine, width=2, chunk=16, **changes):
  """Yields the base URL of a server on the loopback address."""
  import uvicorn

  from fnx.serve.app import make_app
  from fnx.serve.options import Options

  limits = {"context": 900, "max_tokens": 20, "most_requests": 6, "most_body_bytes": 2**16}
  limits |= {"most_pixels": 10**6, "most_held_bytes": 2**24, "hosts": ()}
  options = Options(**{"name": "tiny", "api_key": None, "depth": 3, **limits, **changes})
  app = make_app(engine, engine.batch(width, chunk=chunk), options)
  server = uvicorn.Server(uvicorn.Config(app, log_config=None))
  with socket.create_server(("127.0.0.1", 0)) as listener:
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
      yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    finally:
      server.should_exit = True
      thread.join()
