"""Ctrl-C, failures, callbacks that wait, and forks. No request may hang or lose a token."""

import contextlib
import functools
import os
import signal
import threading

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import fnx
from fnx.engine import request, slots
from fnx.engine.prefix_cache import PrefixCache
from fnx.engine.programs import Programs
from fnx.ple import Prefetcher, Table
from fnx.speculative import LookupDrafter
from fnx.system import interrupts
from fnx.weights import read_table, save
from tests.support import some_tokens, tiny_engine, tiny_weights

REQUESTS = [
  {"prompt": some_tokens(length, seed), "max_tokens": most, "temperature": 3.0, "seed": seed}
  | {"stop_tokens": stops}
  for seed, (length, most, stops) in enumerate(
    [(13, 45, []), (20, 12, []), (5, 30, [7]), (3, 1, [])]
  )
]


@functools.cache
def solo(index):
  return tiny_engine().generate(**REQUESTS[index], chunk=16).tokens


@pytest.fixture(autouse=True)
def as_in_a_terminal():
  for index in range(len(REQUESTS)):
    solo(index)
  before = signal.signal(signal.SIGINT, signal.default_int_handler)
  yield
  signal.signal(signal.SIGINT, before)


def press_ctrl_c():
  signal.raise_signal(signal.SIGINT)


def run_out_of_memory():
  raise MemoryError("out of memory")


def break_in():
  """As a second Ctrl-C does, or a timeout's signal handler."""
  raise KeyboardInterrupt


# Where in a step something can happen, each with whether that is before or after the call.
PLACES = {
  "before a program": (Programs, "_enqueue", False),
  "after a program": (Programs, "_enqueue", True),
  "between two rows": (request.Request, "record_round", True),
  "in a resize": (slots, "_resized", True),
  "before a join": (slots.Slots, "join", False),
}


@contextlib.contextmanager
def happening(event, place, skipped=0):
  """Yields a list that is not empty once `event` has been called."""
  owner, name, is_after = PLACES[place]
  real, calls, happened = getattr(owner, name), [], []

  def patched(*args, **kwargs):
    calls.append(1)
    is_now = len(calls) == skipped + 1
    result = real(*args, **kwargs) if is_after or not is_now else None
    if is_now:
      happened.append(1)
      event()
    return result if is_after or not is_now else real(*args, **kwargs)

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(owner, name, patched)
    yield happened


class Batches(RuleBasedStateMachine):
  """Whatever happens, a request has the start of its solo tokens, and ends whole or in an error."""

  def __init__(self):
    super().__init__()
    self.patch = pytest.MonkeyPatch()
    self.submitted = []
    self.callback_event = None
    self.may_fail = set()

  @initialize(runs_ahead=st.booleans(), budget=st.sampled_from([0, 2**30]))
  def start(self, runs_ahead, budget):
    self.patch.setattr(tiny_engine()._programs, "runs_ahead", runs_ahead)
    self.patch.setattr(tiny_engine(), "prefixes", PrefixCache(budget, 2048))
    self.batch = tiny_engine().batch(3, chunk=16)

  @rule(index=st.sampled_from(range(len(REQUESTS))))
  def submit(self, index):
    heard = []

    def listen(tokens):
      heard.extend(tokens)
      event, self.callback_event = self.callback_event, None
      if event:
        event(ticket)

    ticket = self.batch.submit(**REQUESTS[index], on_tokens=listen)
    self.submitted.append((index, ticket, heard))

  @rule(count=st.integers(1, 6))
  def step(self, count):
    for _ in range(count):
      self.batch.step()

  @precondition(lambda self: self.submitted)
  @rule(which=st.integers(0, 9))
  def cancel(self, which):
    self.submitted[which % len(self.submitted)][1].cancel()

  @rule(place=st.sampled_from(sorted(PLACES)), skipped=st.integers(0, 3))
  def ctrl_c(self, place, skipped):
    arrived = False
    with happening(press_ctrl_c, place, skipped) as happened:
      try:
        self.step(2)
      except KeyboardInterrupt:
        arrived = True
    assert arrived == bool(happened)

  @rule(
    event=st.sampled_from([run_out_of_memory, break_in]),
    place=st.sampled_from(sorted(PLACES)),
    skipped=st.integers(0, 3),
  )
  def failure(self, event, place, skipped):
    running = [ticket for _, ticket, _ in self.submitted if not ticket.done]
    with happening(event, place, skipped) as happened, contextlib.suppress(KeyboardInterrupt):
      self.step(2)
    self.may_fail.update(running if happened else ())

  @rule(kind=st.sampled_from(["interrupt", "error", "step", "wait"]))
  def in_a_callback(self, kind):
    def event(ticket):
      if kind == "interrupt":
        press_ctrl_c()
      elif kind == "error":
        self.may_fail.add(ticket)
        raise fnx.FnxError("the caller's own")
      elif kind == "step":
        self.step(2)
      else:
        assert self.batch.submit(**REQUESTS[1]).result().tokens == solo(1)

    self.callback_event = event
    with contextlib.suppress(KeyboardInterrupt):
      self.step(1)
    self.callback_event = None

  @invariant()
  def no_token_is_wrong_or_skipped(self):
    for index, ticket, heard in self.submitted:
      assert ticket.tokens == solo(index)[: len(ticket.tokens)]
      assert heard == ticket.tokens[: len(heard)]

  def teardown(self):
    with contextlib.closing(contextlib.ExitStack()) as undoing:
      undoing.callback(self.patch.undo)
      self.every_request_ends()

  def every_request_ends(self):
    assert not self.submitted or not all(self.batch.step() for _ in range(999))
    for index, ticket, heard in self.submitted:
      try:
        result = ticket.result()
      except fnx.FnxError:
        assert ticket in self.may_fail
      else:
        whole = result.tokens if result.finish_reason == "cancelled" else solo(index)
        assert heard == result.tokens == whole == solo(index)[: len(whole)]


TestBatches = Batches.TestCase
TestBatches.settings = settings(max_examples=60, stateful_step_count=25)


def test_without_the_hold_on_ctrl_c_the_machine_fails(monkeypatch):
  monkeypatch.setattr(interrupts, "held", contextlib.nullcontext)
  machine = Batches()
  machine.start(runs_ahead=False, budget=0)
  machine.submit(0)
  machine.ctrl_c("between two rows", 0)
  with pytest.raises(AssertionError):
    machine.teardown()


@pytest.mark.parametrize("call", ["generate", "score"])
def test_ctrl_c_during_a_gather_arrives_as_itself(call, monkeypatch):
  real = Prefetcher.gather
  monkeypatch.setattr(Prefetcher, "gather", lambda *args: press_ctrl_c() or real(*args))
  with pytest.raises(KeyboardInterrupt):
    getattr(tiny_engine(), call)(some_tokens(13), chunk=16 if call == "generate" else 7)
  assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait():
  reached = []
  with pytest.raises(KeyboardInterrupt), interrupts.held():
    for press in range(3):
      press_ctrl_c()
      reached.append(press)
  assert reached == [0]


def test_a_request_that_finds_no_memory_fails_alone():
  batch = tiny_engine().batch(2, chunk=16)
  running = batch.submit(**REQUESTS[0])
  batch.step()
  with happening(run_out_of_memory, "in a resize", skipped=4) as happened:
    doomed = batch.submit(**REQUESTS[2])
    with pytest.raises(fnx.FnxError, match="MemoryError: out of memory"):
      doomed.result()
  assert happened and running.result().tokens == solo(0)


def test_a_drafter_that_raises_fails_its_requests_with_the_cause():
  class Faulty(LookupDrafter):
    def observe(self, *_):
      raise LookupError("no such slot")

  with pytest.raises(fnx.FnxError, match="LookupError: no such slot") as raised:
    tiny_engine().generate(some_tokens(5), drafter=Faulty())
  assert isinstance(raised.value.__cause__, LookupError)


def test_a_callback_may_wait_for_its_own_request():
  results = []
  batch = tiny_engine().batch(2, chunk=16)
  ticket = batch.submit(**REQUESTS[1], on_tokens=lambda _: results.append(ticket.result()))
  assert ticket.result().tokens == results[0].tokens == solo(1)


def test_threads_share_a_batch():
  batch, found = tiny_engine().batch(3, chunk=16), {}

  def ask(index):
    found[index] = batch.submit(**REQUESTS[index]).result().tokens

  threads = [threading.Thread(target=ask, args=(i,)) for i in range(len(REQUESTS))]
  for thread in threads:
    thread.start()
  for thread in threads:
    thread.join()
  assert found == {index: solo(index) for index in range(len(REQUESTS))}


def passes_in_a_child(check):
  if not (child := os.fork()):
    status = 1
    try:
      signal.signal(signal.SIGALRM, signal.SIG_DFL)
      signal.alarm(60)
      check()
      status = 0
    finally:
      os._exit(status)
  return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_that_it_cannot_run_a_model():
  engine = tiny_engine()
  ticket = engine.batch(1).submit(some_tokens(5))

  def check():
    for call in (ticket.result, fnx.load, lambda: engine.generate([1]), lambda: engine.score([1])):
      with pytest.raises(fnx.FnxError, match="forked after JAX had started"):
        call()

  assert jax.devices() and passes_in_a_child(check)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("native", [None, False])
def test_a_forked_child_reads_the_table_even_if_the_parent_was_in_a_gather(
  native, tmp_path, monkeypatch
):
  save(tiny_weights(), tmp_path)
  table, tokens = read_table(tmp_path).with_options(native=native), some_tokens(40)
  expected, parent, real = tiny_weights().table.gather(tokens), os.getpid(), Table.gather
  is_inside, may_go_on = threading.Event(), threading.Event()

  def gather(*args):
    if os.getpid() == parent:
      is_inside.set()
      may_go_on.wait()
    return real(*args)

  monkeypatch.setattr(Table, "gather", gather)
  prefetcher = Prefetcher(table)
  prefetcher.hint(tokens)
  is_inside.wait()

  def check():
    prefetcher.hint(tokens)
    np.testing.assert_array_equal(prefetcher.gather(tokens), expected)

  passed = passes_in_a_child(check)
  may_go_on.set()
  assert passed
