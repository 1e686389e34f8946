"""A batch's rounds. The device runs ahead, and the requests learn of one round at a time.

Python takes longer than a small model's round. So on the CPU one call runs several rounds, and a
card gets its next call before the last one's tokens are read.
"""

import collections
import dataclasses
from typing import Any

import jax

from fnx.engine.drafting import Drafting
from fnx.engine.programs import Programs, StepResult
from fnx.engine.request import Drawn, Request
from fnx.engine.slots import Slots
from fnx.engine.steps import MOST_ROUNDS
from fnx.gain import Choice
from fnx.gain.resting import Backlog

_CALL_S = 0.05  # so that streams stay smooth, and Ctrl-C is prompt


@dataclasses.dataclass(frozen=True)
class _Call:
  step: StepResult
  found: tuple[Any, Any]  # by `about_draws`
  requests: dict[int, Request]  # by the rows that they had then
  width: int
  choice: Choice
  is_chosen: bool  # or else its depth was named
  waking_s: float  # that the head took to catch up before it


class Rounds:
  def __init__(self, programs: Programs, slots: Slots) -> None:
    self._programs = programs
    self._slots = slots
    self._ahead: _Call | None = None
    self._latest_rounds = 1  # in a call
    self._unread: collections.deque[tuple[dict[int, Request], Drawn]] = collections.deque()

  def advance(self, drafting: Drafting, expected: int, may_loop: bool) -> None:
    """Gives each request its next round. `expected` more requests are on their way to a slot.

    Those that the device ran before the latest request came are all given now.
    """
    unserved = set(self._slots.requests.values())
    while any(not request.done for request in unserved):
      if not self._unread:
        call = self._ahead or self._queue(drafting, expected, may_loop)
        self._ahead = None
        assert call
        if self._may_run_ahead(call):
          self._ahead = self._queue(drafting, expected, may_loop, unread=call)
        self._read(drafting, call)
      requests, drawn = self._unread.popleft()
      for row, request in requests.items():
        unserved.discard(request)
        if not request.done:  # it was cancelled, or ended in the round before
          request.record_round(drawn, row)

  def wait(self) -> None:
    """Until the device is idle. Rounds that nobody waits for are dropped."""
    if self._unread and all(each.done for each in self._unread[0][0].values()):
      self._unread.clear()
    if ahead := self._ahead:
      if all(each.done for each in ahead.requests.values()):
        self._ahead = None
      ahead.step.wait()

  def _queue(
    self, drafting: Drafting, expected: int, may_loop: bool, unread: _Call | None = None
  ) -> _Call | None:
    """None if it would need the tokens of the `unread` call."""
    programs = self._programs
    slots = self._slots
    slots.narrow(self._latest_rounds, expected)
    asked = [request.settings for request in slots.requests.values()]
    named = max(each.depth or 0 for each in asked)
    chosen = None if named else self._choose(drafting)
    choice = chosen or Choice.named(named)
    wakes = drafting.rests and choice.uses_drafter
    if unread and (choice.copies or (wakes and not unread.choice.uses_drafter)):
      return None
    may_loop &= programs.may_loop and not any(each.needs_every_round for each in asked)
    count = self._rounds_in_a_call(choice) if may_loop else 1
    slots.make_room(count * (choice.depth + 1) - 1 + (unread.choice.depth + 1 if unread else 0))
    waking_s = self._catch_up(drafting) if wakes else 0.0
    before = slots.rows.cursor
    slots.rows, step = programs.rounds(drafting, slots.rows, choice, count)
    top = max((each.logprobs for each in asked if each.logprobs is not None), default=None)
    of_sampler = any(each.sampled_logprobs for each in asked)
    found = programs.about_draws(step.output.last, before, slots.rows.context, top, of_sampler)
    return _Call(step, found, dict(slots.requests), slots.width, choice, bool(chosen), waking_s)

  def _choose(self, drafting: Drafting) -> Choice | None:
    """For the requests that name no depth, if there are any."""
    free = {row: each for row, each in self._slots.requests.items() if each.settings.depth is None}
    if not (free and drafting.chooser):
      return None
    if drafting.chooser.is_standing(self._slots.width):
      return Choice()
    for request in free.values():
      drafting.chooser.follow(request.repeats, request.tokens)
    return drafting.chooser.choose(self._slots.width, {row: x.repeats for row, x in free.items()})

  def _rounds_in_a_call(self, choice: Choice) -> int:
    round_s = self._programs.round_s.get((self._slots.width, choice.program), _CALL_S)
    return max(min(int(_CALL_S / round_s), MOST_ROUNDS, choice.most_rounds), 1)

  def _catch_up(self, drafting: Drafting) -> float:
    """Shows the head what it has missed while it rested. Returns the time that took."""
    slots = self._slots
    if not (missed := {row: [*x.backlog] for row, x in slots.requests.items() if x.backlog}):
      return 0.0
    for row in missed:
      slots.requests[row].backlog.clear()
    backlog = Backlog.of(self._programs.model.config, slots.width, missed)
    slots.rows, step = self._programs.catch_up(drafting, slots.rows, backlog)
    return step.seconds

  def _read(self, drafting: Drafting, call: _Call) -> None:
    last, each, count = call.step.wait().output
    each = each or last.replace(logits=None)
    each = each if drafting.rests else each.replace(streams=None)
    each, count, logprobs, sampled = jax.device_get((each, count, *call.found))
    each = jax.tree.map(lambda x: x[None] if count is None else x[:count].copy(), each)
    self._latest_rounds = len(each.count)
    for request in call.requests.values():
      if not request.done:
        request.charge("decode_s", call.step)
    leaves, structure = jax.tree.flatten(each)
    for own in zip(*leaves, strict=True):
      emitted = jax.tree.unflatten(structure, own)
      self._unread.append((call.requests, Drawn(call.step, emitted, logprobs, sampled)))

    kind = call.width, call.choice.program
    is_warm = kind in self._programs.round_s  # a program's first call also waits for its memory
    self._programs.round_s[kind] = call.step.seconds / len(each.count)
    if call.is_chosen and drafting.chooser and is_warm:
      drafting.chooser.record(call.width, call.choice, each, call.step.seconds, call.waking_s)

  def _may_run_ahead(self, current: _Call) -> bool:
    """A trace of memory needs each round's tokens before the next."""
    if not self._programs.runs_ahead or self._programs.recorder:
      return False
    left = (each.settings.max_tokens - len(each.tokens) for each in self._slots.requests.values())
    return max(left) > current.choice.depth + 1
