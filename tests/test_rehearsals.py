"""A prepared batch compiles beside its steps, so only a request that lacks a program waits."""

import threading

import pytest

import fnx
from fnx.engine.programs import Programs
from tests.support import some_tokens, tiny_engine, tiny_weights

HOT = {"max_tokens": 12, "temperature": 2.0, "stop_tokens": []}


@pytest.fixture
def compiled_in_a_step(monkeypatch):
  names = []
  compile_ = Programs._compile

  def noting(programs, name, *arguments):
    if threading.current_thread() is threading.main_thread():
      names.append(name)
    return compile_(programs, name, *arguments)

  monkeypatch.setattr(Programs, "_compile", noting)
  return names


def prepared(width, context=300):
  batch = fnx.Engine(tiny_weights(), prefix_budget=2**30).batch(width, chunk=16)
  batch.prepare(context=context)
  return batch


def test_no_step_compiles_whatever_joins_and_each_reply_is_its_solo_run(compiled_in_a_step):
  extras = [{}, {"logprobs": 2}, {"depth": 0}, {"logprobs": 0, "echo": True}, {"max_tokens": 40}]
  requests = [HOT | {"prompt": some_tokens(5 + 9 * i, i)} | each for i, each in enumerate(extras)]
  batch = prepared(3)
  tickets = []
  for request in [*requests, requests[1]]:
    tickets.append(batch.submit(**request))
    batch.step()
  replies = [ticket.result() for ticket in tickets]
  assert not compiled_in_a_step
  for request, reply in zip(requests, replies, strict=False):
    solo = tiny_engine().generate(**request, chunk=16)
    assert (reply.tokens, reply.logprobs) == (solo.tokens, solo.logprobs)


def test_others_stream_and_overtake_while_one_waits_for_its_program(monkeypatch):
  batch = prepared(3)
  may_compile = threading.Event()
  compile_ = Programs._compile
  monkeypatch.setattr(Programs, "_compile", lambda *call: may_compile.wait(60) and compile_(*call))
  running = batch.submit(some_tokens(5), **HOT)
  batch.step()
  waiting = batch.submit(some_tokens(6), logprobs=0, **HOT)
  later = batch.submit(some_tokens(7), **HOT)
  assert running.result().tokens and later.result().tokens and not waiting.tokens
  may_compile.set()
  assert len(waiting.result().logprobs) == 12


def test_a_program_that_cannot_be_compiled_fails_only_the_request_that_needs_it(monkeypatch):
  def fail(*_):
    raise fnx.FnxError("no such program")

  batch = prepared(3)
  monkeypatch.setattr(Programs, "logprobs", fail)
  unlucky = batch.submit(some_tokens(5), logprobs=0, **HOT)
  other = batch.submit(some_tokens(5), **HOT)
  with pytest.raises(fnx.FnxError, match="no such program"):
    unlucky.result()
  assert other.result().tokens == tiny_engine().generate(some_tokens(5), chunk=16, **HOT).tokens
