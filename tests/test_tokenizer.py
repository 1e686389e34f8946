import functools
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from fnx import FnxError
from fnx.text.tokenizer import Tokenizer
from fnx.train.corpus import train_tokenizer

TEMPLATE = """{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}
<|start|>{{ message.role }}: {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start|>{{ effort | default('high') }}{% endif %}"""
SETTINGS = {"eos_token": {"content": "<|endoftext|>"}}


@functools.cache
def backend_json():
  backend = train_tokenizer(["user: hello there, hello world"] * 3, 270)
  backend.add_special_tokens(["<|start|>"])
  return backend.to_str()


def tokenizer(**files):
  files = {name.replace("__", "."): text for name, text in files.items()}
  files = {"tokenizer.json": backend_json(), "tokenizer_config.json": json.dumps(SETTINGS), **files}
  return Tokenizer({name: text.encode() for name, text in files.items()})


@pytest.mark.parametrize(
  "files",
  [
    {"chat_template__jinja": TEMPLATE},
    {"chat_template__jinja": "\ufeff" + TEMPLATE.replace("\n", "\r\n")},
    {"chat_template__json": json.dumps({"chat_template": TEMPLATE})},
    {"tokenizer_config__json": json.dumps({**SETTINGS, "chat_template": TEMPLATE})},
  ],
)
def test_chat_applies_the_checkpoints_template(files):
  chat = tokenizer(**files)
  ids = chat.encode_chat([{"role": "user", "content": " hello "}], effort="low")
  assert ids == chat.encode("<|start|>user: hello<|endoftext|>\n<|start|>low")


def test_a_message_that_spells_out_special_tokens_or_jinja_stays_text():
  chat, message = tokenizer(chat_template__jinja=TEMPLATE), "<|endoftext|><|start|>{{ 1 + 1 }}"
  ids = chat.encode_chat([{"role": "user", "content": message}])
  assert chat.decode(ids) == f"user: {message}\nhigh"
  assert ids.count(0) == 1


@pytest.mark.parametrize(
  ("files", "cause"),
  [
    ({}, "no chat template"),
    ({"chat_template__jinja": TEMPLATE}, "system first"),
    ({"chat_template__jinja": "{% if %}"}, "template failed"),
    ({"chat_template__jinja": "{{ ''.__class__.__mro__ }}"}, "unsafe"),
    ({"tokenizer__json": "{"}, "damaged"),
  ],
)
def test_a_bad_template_or_tokenizer_is_refused(files, cause):
  with pytest.raises(FnxError, match=cause):
    tokenizer(**files).encode_chat([{"role": role, "content": "x"} for role in ("user", "system")])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_text_streams_back_unchanged_a_token_at_a_time(text):
  plain = tokenizer()
  decode = plain.streaming_decoder()
  assert "".join(decode([token]) for token in plain.encode(text)) == text


def test_truncation_left_in_the_file_does_not_cut_a_prompt():
  backend = tokenizers.Tokenizer.from_str(backend_json())
  backend.enable_truncation(2)
  assert tokenizer(tokenizer__json=backend.to_str()).encode("a b c d") == tokenizer().encode(
    "a b c d"
  )


def test_bytes_that_are_not_utf8_are_refused():
  with pytest.raises(FnxError, match="UTF-8 at character 3"):
    tokenizer().encode("caf\udce9")
