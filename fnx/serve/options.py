"""What the operator of a server chooses."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
  name: str
  api_key: str | None
  context: int  # the most tokens of a prompt and its reply
  max_tokens: int  # of a chat that names no limit
  depth: int | None
  most_requests: int  # running or waiting; each prompt and each of `n` counts
  most_body_bytes: int
  most_pixels: int  # of one request's pictures, as they were sent
  most_held_bytes: int  # by the prompts of all requests
  hosts: tuple[str, ...]  # names under which a server without a key is reached
