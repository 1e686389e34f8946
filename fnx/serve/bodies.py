"""The fields that a request may have. Any other is refused by name."""

import re
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from fnx.errors import FnxError
from fnx.validation.json_files import Fields, first_fault, parse_object

Body = TypeVar("Body", bound="Common")
Item = TypeVar("Item")
# Otherwise pydantic would describe the fault in each of a million items.
_List = Annotated[list[Item], pydantic.Field(fail_fast=True)]
_Top = Annotated[int, pydantic.Field(ge=0, le=20)]
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
# Parsed, a body can take thirty times its size.
_MOST_STRUCTURES = 2**17  # strings, lists and objects
_MOST_VALUES = 2**21
_MOST_IN_A_CHAT = 2**18  # which has no lists of ids
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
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
  include_obfuscation: bool = False  # padding, which a client skips
  continuous_usage_stats: Literal[False] = False


class _Text(_Closed):
  type: Literal["text"]


class _WithoutEffect(_Closed):
  """Labels and hints that change no output, and features that fnx lacks at their neutral values."""

  user: Any = None
  metadata: Any = None
  safety_identifier: Any = None
  service_tier: Any = None
  store: Any = None
  prediction: Any = None
  prompt_cache_key: Any = None
  prompt_cache_options: Any = None
  prompt_cache_retention: Any = None
  request_id: Any = None
  session_id: Any = None
  priority: Any = None
  stream_interval: Any = None
  cache_prompt: Any = None
  add_special_tokens: bool = False  # this family's tokenizers add none
  spaces_between_special_tokens: bool = True  # those are left out of the text
  skip_special_tokens: Literal[True] = True
  include_stop_str_in_output: Literal[False] = False
  use_beam_search: Literal[False] = False
  length_penalty: float = 1.0  # only beams have one
  best_of: Literal[1] = 1
  min_tokens: Literal[0] = 0
  bad_words: Annotated[list[Any], pydantic.Field(max_length=0)] = []
  suffix: Literal[""] = ""
  response_format: _Text | None = None
  modalities: _List[Literal["text"]] = []
  verbosity: Literal["medium"] = "medium"


class Common(_WithoutEffect):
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
  stop: str | _List[str] | None = None
  # Beyond OpenAI's, under vLLM's names where it has one.
  top_k: int | None = None
  min_p: float | None = None
  repetition_penalty: float | None = None
  thinking_budget: int | None = None
  thinking_token_budget: Annotated[int, pydantic.Field(ge=-1)] = -1
  stop_token_ids: Annotated[_List[int], pydantic.Field(max_length=4096)] = []
  ignore_eos: bool = False
  return_token_ids: bool = False
  return_tokens_as_token_ids: bool = False
  cache_salt: Annotated[str, pydantic.Field(min_length=1, max_length=1024)] = ""

  def settings(self, stop_tokens: list[int]) -> dict[str, Any]:
    """`stop_tokens` are the checkpoint's."""
    settings = self.model_dump(include=set(_AS_THEY_ARE), exclude_none=True)
    if self.top_k == -1:
      settings["top_k"] = 0
    budget = self.thinking_token_budget
    if budget >= 0 and settings.setdefault("thinking_budget", budget) != budget:
      raise Refusal("thinking_budget and thinking_token_budget differ", "thinking_budget")
    return settings | {"stop_tokens": self.stop_token_ids + stop_tokens * (not self.ignore_eos)}

  def seeds(self) -> list[int]:
    first = secrets.randbits(31) if self.seed is None else self.seed
    return [(first + i) % 2**64 for i in range(self.n)]


class Completion(Common):
  prompt: str | _List[int] | _List[str] | _List[_List[int]]
  echo: bool = False
  logprobs: _Top | None = None

  def prompts(self) -> list[Any]:
    is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
    return [self.prompt] if is_one else list(self.prompt)


class _Function(Fields):
  name: str


class _Tool(Fields):
  type: Literal["function"]
  function: _Function


class _Call(_Function):
  arguments: str | dict[str, Any] | None = None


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
    if url.count("%") > _MOST_STRUCTURES:  # each takes 100 bytes to decode
      raise ValueError("it should be in base64")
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
  role: Literal["system", "developer", "user", "assistant", "tool", "function"]
  content: str | _List[_Part] | None = None
  tool_calls: _List[_ToolCall] | None = None
  function_call: _Call | None = None
  audio: None = None
  images: None = None  # Ollama's place for them


class Chat(Common):
  messages: Annotated[_List[_Message], pydantic.Field(min_length=1)]
  max_completion_tokens: Annotated[int, pydantic.Field(ge=1)] | None = None
  logprobs: bool = False
  top_logprobs: _Top | None = None
  tools: _List[_Tool] = []
  tool_choice: Literal["auto", "none"] = "auto"
  parallel_tool_calls: bool = True
  reasoning_effort: str | None = None
  enable_thinking: bool | None = None
  include_reasoning: bool = True
  echo: Literal[False] = False
  documents: _List[dict[str, Any]] | None = None
  chat_template_kwargs: dict[str, Any] = {}
  add_generation_prompt: bool | None = None
  continue_final_message: bool | None = None


def parse(kind: type[Body], data: bytes | bytearray) -> tuple[Body, dict[str, Any]]:
  """The checked fields, and the JSON itself, whose order a template keeps. Null means absent."""
  if 0 in data[:4]:  # the counts would be wrong
    raise Refusal("the body must be UTF-8")
  check_counts([data], is_chat=kind is Chat)
  raw = {name: x for name, x in parse_object(data, "the body").items() if x is not None}
  for name in raw:
    if name not in kind.model_fields:
      raise Refusal(f"{name:.80}: fnx does not support it", name[:80])
  try:
    return kind.model_validate(raw), raw
  except pydantic.ValidationError as error:
    place, fault = first_fault(error, raw)
    raise Refusal(f"{place}: {fault}", place) from error


def check_counts(documents: Sequence[bytes | bytearray], is_chat: bool) -> None:
  """Of all this JSON together, before it is parsed."""
  structures = 0
  values = 0
  for data in documents:
    bare, strings = _STRING.subn(b"", data, count=_MOST_STRUCTURES + 1)
    structures += strings + bare.count(b"[") + bare.count(b"{")
    values += bare.count(b",")
    if structures > _MOST_STRUCTURES:
      raise Refusal(f"the body has over {_MOST_STRUCTURES} strings, lists and objects", status=413)
    if values >= (most := _MOST_IN_A_CHAT if is_chat else _MOST_VALUES):
      raise Refusal(f"the body has over {most} values", status=413)
