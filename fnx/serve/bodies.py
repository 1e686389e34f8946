"""The fields that a request may have. Any other is refused by name."""

import json
import secrets
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from fnx.errors import FnxError
from fnx.validation.json_files import Fields, first_fault, parse_object

Body = TypeVar("Body", bound="Common")
_Top = Annotated[int, pydantic.Field(ge=0, le=20)]
# These have the names of `Batch.submit`'s keywords.
_AS_THEY_ARE = (
  *("temperature", "top_p", "top_k", "min_p", "logit_bias", "stop", "thinking_budget"),
  *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class Refusal(FnxError):
  def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
    super().__init__(message)
    self.param = param
    self.status = status


class _Closed(Fields):
  model_config = pydantic.ConfigDict(extra="forbid")


class _StreamOptions(_Closed):
  include_usage: bool = False
  include_obfuscation: Literal[False] = False


class Common(_Closed):
  model: str | None = None
  max_tokens: Annotated[int, pydantic.Field(ge=0)] | None = None
  n: Annotated[int, pydantic.Field(ge=1, le=128)] = 1
  stream: bool = False
  stream_options: _StreamOptions = _StreamOptions()
  seed: int | None = None
  temperature: float | None = None
  top_p: float | None = None
  presence_penalty: float | None = None
  frequency_penalty: float | None = None
  logit_bias: dict[str, float] | None = None
  stop: str | list[str] | None = None
  user: str | None = None  # a label, which changes nothing
  # Beyond OpenAI's, under vLLM's names where it has one.
  top_k: int | None = None
  min_p: float | None = None
  repetition_penalty: float | None = None
  thinking_budget: int | None = None
  ignore_eos: bool = False
  return_token_ids: bool = False
  return_tokens_as_token_ids: bool = False

  def settings(self) -> dict[str, Any]:
    settings = self.model_dump(include=set(_AS_THEY_ARE), exclude_none=True)
    if self.top_k == -1:
      settings["top_k"] = 0
    return settings | ({"stop_tokens": []} if self.ignore_eos else {})

  def seeds(self) -> list[int]:
    first = secrets.randbits(31) if self.seed is None else self.seed
    return [(first + i) % 2**64 for i in range(self.n)]


class Completion(Common):
  prompt: str | list[int] | list[str] | list[list[int]]
  echo: bool = False
  logprobs: _Top | None = None
  best_of: Literal[1] = 1

  def prompts(self) -> list[Any]:
    is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
    return [self.prompt] if is_one else list(self.prompt)


class _Function(Fields):
  name: str


class _Tool(Fields):
  type: Literal["function"]
  function: _Function


class _Call(_Function):
  arguments: str | dict[str, Any] = {}


class _ToolCall(Fields):
  function: _Call


class _TextPart(Fields):
  type: Literal["text"]
  text: str


class _ImageUrl(_Closed):
  url: str
  detail: Literal["auto", "high"] | None = None

  @pydantic.field_validator("url")
  @classmethod
  def _holds_the_image(cls, url: str) -> str:
    if not url.startswith("data:"):
      raise ValueError("it should be a data URL, since this server fetches no URL and no file")
    return url


class _ImagePart(_Closed):
  type: Literal["image_url"]
  image_url: _ImageUrl


def _of_a_known_kind(part: Any) -> Any:
  if isinstance(part, dict) and (kind := part.get("type")) not in ("text", "image_url"):
    raise ValueError(f"it should be text or an image_url, since fnx reads no {kind!s:.40} part")
  return part


_Part = Annotated[
  _TextPart | _ImagePart,
  pydantic.Field(discriminator="type"),
  pydantic.BeforeValidator(_of_a_known_kind),
]


class _Message(Fields):
  role: Literal["system", "developer", "user", "assistant", "tool"]
  content: str | list[_Part] | None = None
  tool_calls: list[_ToolCall] | None = None
  function_call: None = None
  audio: None = None
  images: None = None  # Ollama's place for them


class _Text(_Closed):
  type: Literal["text"]


class Chat(Common):
  messages: Annotated[list[_Message], pydantic.Field(min_length=1)]
  max_completion_tokens: Annotated[int, pydantic.Field(ge=1)] | None = None
  logprobs: bool = False
  top_logprobs: _Top | None = None
  tools: list[_Tool] = []
  tool_choice: Literal["auto", "none"] = "auto"
  parallel_tool_calls: Literal[True] = True
  reasoning_effort: str | None = None
  response_format: _Text | None = None
  store: Literal[False] = False
  chat_template_kwargs: dict[str, Any] = {}
  add_generation_prompt: bool | None = None
  continue_final_message: bool | None = None


def parse(kind: type[Body], data: bytes) -> tuple[Body, dict[str, Any]]:
  """The checked fields, and the JSON itself, whose order a template keeps. Null means absent."""
  raw = {name: x for name, x in parse_object(data, "the body").items() if x is not None}
  try:
    return kind.model_validate(raw), raw
  except pydantic.ValidationError as error:
    place, fault = first_fault(error, raw)
    raise Refusal(f"{place}: {fault}", place) from error


def messages_for_a_template(raw: dict[str, Any]) -> list[dict[str, Any]]:
  """The API has a call's arguments as a string of JSON, and templates want them as a dict."""
  messages = json.loads(json.dumps(raw["messages"]))
  for i, message in enumerate(messages):
    if message["role"] == "developer":
      message["role"] = "system"
    for function in (call["function"] for call in message.get("tool_calls") or ()):
      if isinstance(arguments := function.get("arguments"), str):
        function["arguments"] = parse_object(arguments or "{}", f"messages.{i}.tool_calls")
  return messages


def template_options(body: Chat, raw: dict[str, Any]) -> dict[str, Any]:
  for name in ("chat_template", "sanitize_control_tokens", "messages", "self"):
    if name in body.chat_template_kwargs:
      raise Refusal(f"a client may not set {name}", f"chat_template_kwargs.{name}")
  names = ("reasoning_effort", "add_generation_prompt", "continue_final_message")
  options = body.chat_template_kwargs | {name: raw[name] for name in names if name in raw}
  return options | ({"tools": raw["tools"]} if body.tools and body.tool_choice != "none" else {})
