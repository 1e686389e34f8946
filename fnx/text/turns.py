"""Finding a conversation's parts among its token ids, however those were made."""

import numpy as np

from fnx.errors import FnxError
from fnx.text.tokenizer import Tokenizer

THINK = "<think>"
END_THINK = "</think>"


class Turns:
  def __init__(self, tokenizer: Tokenizer) -> None:
    self.think = tokenizer.id_of(THINK)
    self.end_think = tokenizer.id_of(END_THINK)
    self._header = _reply_header(tokenizer)

  def boundaries(self, prompt: np.ndarray) -> list[int]:
    """Where later prompts are likely to part from this one, if it is a chat.

    That is before the header of the reply, since a client may not send the thinking back, and at
    the end of the first turn, which as a system prompt many conversations share.
    """
    if not self._header:
      return []
    openings = np.flatnonzero(prompt == self._header[0]).tolist()
    replies = (at for at in reversed(openings) if self._has_header(prompt, at))
    if (last := next(replies, None)) is None:
      return []
    return sorted({last, *[at for at in openings if 0 < at < last][:1]} - {0})

  def is_thinking(self, prompt: np.ndarray) -> bool:
    marks = prompt[(prompt == self.think) | (prompt == self.end_think)]
    return bool(len(marks) and marks[-1] == self.think)

  def _has_header(self, prompt: np.ndarray, at: int) -> bool:
    return prompt[at : at + len(self._header)].tolist() == self._header


def _reply_header(tokenizer: Tokenizer) -> list[int]:
  """The first ids of the template's generation prompt, which no option for thinking changes."""
  try:
    closed, opened = (
      tokenizer.encode_chat([{"role": "user", "content": "a"}], add_generation_prompt=is_opened)
      for is_opened in (False, True)
    )
  except FnxError:  # there is no template, or it needs more than this
    return []
  return opened[len(closed) :][:2] if opened[: len(closed)] == closed else []
