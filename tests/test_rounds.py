"""Rule 2, on the pure round. Random weights accept few drafts, so the drafts here are scripted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnx.model import FlashNext
from fnx.ple import HostGather
from fnx.reference import ReferenceDecoder, reference_draw
from fnx.speculative import (
  Cursor,
  Decoder,
  Proposal,
  RecurrentSlots,
  Replay,
  Sampler,
  TrailCommit,
  sampling_noise,
)
from tests.support import TINY, assert_same_bits, assert_same_state, some_tokens, tiny_weights

PROMPT, DEPTH, LENGTH = some_tokens(11), 4, 30
SETTINGS = [
  {},
  {"temperature": 0.8, "seed": 3},
  {"presence_penalty": 2.0},
  {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "presence_penalty": 1.0},
]


class Scripted:
  """Right for exactly `right` drafts. Its script and that count are in its memory."""

  def start(self, batch, capacity):
    zeros = jnp.zeros(batch, jnp.int32)
    return {"length": zeros, "right": zeros, "script": jnp.zeros((batch, capacity), jnp.int32)}

  def observe(self, params, memory, tokens, trail, kept):
    return {**memory, "length": memory["length"] + kept}

  def propose(self, params, memory, request):
    steps = jnp.arange(request.depth)
    truth = jnp.take_along_axis(memory["script"], memory["length"][:, None] + 1 + steps, axis=1)
    drafts = (truth + (steps == memory["right"][:, None])) % TINY.vocab_size
    return Proposal(drafts, jnp.ones(drafts.shape)), memory


@functools.cache
def gather():
  return HostGather(tiny_weights().table)


def decoder(strategy="trail"):
  strategies = {"trail": TrailCommit(), "slots": RecurrentSlots(2), "replay": Replay()}
  return Decoder(FlashNext(TINY), gather(), Scripted(), strategies[strategy])


@functools.cache
def one_round(strategy):
  return jax.jit(decoder(strategy).round, static_argnums=3, donate_argnums=1)


@functools.cache
def prefilled():
  params, context = tiny_weights().params, decoder().start(1, 64)
  return jax.device_get(
    jax.jit(decoder().prefill)(params, context, PROMPT[None], np.array([11]))[0]
  )


def decode(settings, depth, script=(), right=0, stops=(), max_tokens=LENGTH, strategy="trail"):
  """Returns the tokens of each step, and the last context and cursor."""
  context = prefilled()
  full = np.resize([*PROMPT, *script], (1, 64)).astype(np.int32)
  memory = {**context.memory, "script": full, "right": np.array([right], np.int32)}
  context = jax.tree.map(jnp.array, context.replace(memory=memory))
  cursor = Cursor.of(Sampler.of(TINY.vocab_size, **settings), max_tokens, depth, stops)
  cursor, emitted = jax.jit(decoder().begin)(context.logits, context.state.length, cursor)
  steps = []
  while emitted.count[0]:
    steps.append(np.asarray(emitted.tokens)[0, : emitted.count[0]].tolist())
    context, cursor, emitted = one_round(strategy)(tiny_weights().params, context, cursor, depth)
  return steps, context, cursor


def flat(steps):
  return [token for step in steps for token in step]


@pytest.mark.parametrize("settings", SETTINGS)
def test_serial_decoding_draws_the_reference_tokens(settings):
  reference, tokens = ReferenceDecoder(TINY, tiny_weights().tensors()), []
  logits, seed = reference.score(PROMPT)[-1], settings.get("seed", 0)
  filters = {name: value for name, value in settings.items() if name != "seed"}
  for position in range(len(PROMPT), len(PROMPT) + LENGTH):
    noise = np.asarray(sampling_noise(seed, position, TINY.vocab_size))
    tokens.append(reference_draw(logits, noise, seen=tokens, **filters))
    logits = reference.step(tokens[-1])
  assert flat(decode(settings, 0)[0]) == tokens


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("right", range(DEPTH + 1))
def test_drafts_change_neither_tokens_nor_state(settings, right):
  serial_steps, serial, serial_cursor = decode(settings, 0)
  steps, drafted, cursor = decode(settings, DEPTH, flat(serial_steps), right)
  assert flat(steps) == flat(serial_steps)
  assert {len(step) for step in steps[1:-1]} == {right + 1}
  assert_same_state(drafted.state, serial.state)
  assert_same_bits(drafted.logits, serial.logits)
  np.testing.assert_array_equal(cursor.sampler.counts, serial_cursor.sampler.counts)


@pytest.mark.parametrize("end", range(1, 8))
def test_a_stop_or_the_limit_inside_accepted_drafts_acts_as_in_serial_decoding(end):
  settings = {"presence_penalty": 100.0}  # no token repeats, so the stop has one place
  script = flat(decode(settings, 0)[0])
  for ending in ({"stops": [script[end - 1]]}, {"max_tokens": end}):
    steps, drafted, _ = decode(settings, DEPTH, script, DEPTH, **ending)
    assert flat(steps) == script[:end]
    assert drafted.state.length[0] == len(PROMPT) + end - 1
    assert_same_state(drafted.state, decode(settings, 0, **ending)[1].state)


@pytest.mark.parametrize("strategy", ["slots", "replay"])
@pytest.mark.parametrize("right", range(DEPTH + 1))
def test_every_strategy_gives_the_same_tokens_state_and_row_count(strategy, right):
  serial_steps, serial, _ = decode(SETTINGS[3], 0)
  rows = []
  for name in ("trail", strategy):
    gather().counters.clear()
    steps, context, _ = decode(SETTINGS[3], DEPTH, flat(serial_steps), right, strategy=name)
    assert flat(steps) == flat(serial_steps)
    assert_same_state(context.state, serial.state)
    rows.append(gather().counters[0].ngram_rows)
  assert rows[0] == rows[1]


def test_the_scratch_memory_of_a_round_does_not_grow_with_the_caches():
  """The slots strategy falls back to a replay, so this round holds all three ways to roll back."""
  cursor = Cursor.of(Sampler.of(TINY.vocab_size), 9, DEPTH)
  context = jax.eval_shape(lambda: decoder("slots").start(1, 2**16))
  program = one_round("slots").lower(tiny_weights().params, context, cursor, DEPTH).compile()
  keys = context.state.layers[1].mixer.keys
  assert program.memory_analysis().temp_size_in_bytes < keys.size * keys.dtype.itemsize / 4
