"""Rule 2, on the pure round. Random weights accept few drafts, so the drafts here are scripted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnx.model import FlashNext, commit, forward
from fnx.ple import HostGather
from fnx.reference import ReferenceDecoder, reference_draw
from fnx.speculative import Decoder, MtpDrafter, Sampling, sampling_noise
from tests.support import TINY, assert_same_state, some_tokens, tiny_weights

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

  def propose(self, params, memory, token, depth, draw):
    steps = jnp.arange(depth)
    truth = jnp.take_along_axis(memory["script"], memory["length"][:, None] + 1 + steps, axis=1)
    return (truth + (steps == memory["right"][:, None])) % TINY.vocab_size, memory


@functools.cache
def programs():
  decoder = Decoder(FlashNext(TINY), HostGather(tiny_weights().table), Scripted())
  return decoder, jax.jit(decoder.prefill), jax.jit(decoder.round, static_argnums=2)


def decode(settings, depth, script=(), right=0, stops=(), max_tokens=LENGTH):
  """Returns the tokens of each step, and the last `Decoding`."""
  (decoder, prefill, one_round), params = programs(), tiny_weights().params
  mask = np.isin(np.arange(TINY.vocab_size), stops)[None]
  decoding = decoder.start(Sampling.of(**settings), mask, np.array([max_tokens], np.int32), 64)
  full = np.resize([*PROMPT, *script], (1, 64)).astype(np.int32)
  memory = {**decoding.memory, "script": full, "right": np.array([right], np.int32)}
  decoding, emitted = prefill(
    params, decoding.replace(memory=memory), PROMPT[None], np.array([11]), np.array([True])
  )
  steps = []
  while emitted.count[0]:
    steps.append(np.asarray(emitted.tokens)[0, : emitted.count[0]].tolist())
    decoding, emitted = one_round(params, decoding, depth)
  return steps, decoding


def flat(steps):
  return [token for step in steps for token in step]


@pytest.mark.parametrize("settings", SETTINGS)
def test_serial_decoding_draws_the_reference_tokens(settings):
  reference, tokens = ReferenceDecoder(TINY, tiny_weights().tensors()), []
  logits, seed = reference.score(PROMPT)[-1], Sampling.of(**settings).seed[0]
  filters = {name: value for name, value in settings.items() if name != "seed"}
  for position in range(len(PROMPT), len(PROMPT) + LENGTH):
    noise = np.asarray(sampling_noise(seed, position, TINY.vocab_size))
    tokens.append(reference_draw(logits, noise, seen=tokens, **filters))
    logits = reference.step(tokens[-1])
  assert flat(decode(settings, 0)[0]) == tokens


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("right", range(DEPTH + 1))
def test_drafts_change_neither_tokens_nor_state(settings, right):
  serial_steps, serial = decode(settings, 0)
  steps, drafted = decode(settings, DEPTH, flat(serial_steps), right)
  assert flat(steps) == flat(serial_steps)
  assert {len(step) for step in steps[1:-1]} == {right + 1}
  assert_same_state(drafted.state, serial.state)
  np.testing.assert_array_equal(drafted.seen, serial.seen)


@pytest.mark.parametrize("end", range(1, 8))
def test_a_stop_or_the_limit_inside_accepted_drafts_acts_as_in_serial_decoding(end):
  settings = {"presence_penalty": 100.0}  # no token repeats, so the stop has one place
  script = flat(decode(settings, 0)[0])
  for ending in ({"stops": [script[end - 1]]}, {"max_tokens": end}):
    steps, drafted = decode(settings, DEPTH, script, DEPTH, **ending)
    assert flat(steps) == script[:end]
    assert drafted.state.length[0] == len(PROMPT) + end - 1
    assert_same_state(drafted.state, decode(settings, 0, **ending)[1].state)


def test_the_head_drafts_what_the_reference_head_does_however_its_rows_arrived():
  weights, tokens = tiny_weights(), some_tokens(40)
  model = FlashNext(TINY)
  decoder = Decoder(model, HostGather(weights.table), MtpDrafter(model))

  def greedy(logits, drafts, step):
    return logits.argmax(-1).astype(jnp.int32)

  @jax.jit
  def feed_and_draft(params, state, memory, window, kept):
    _, trail = forward(model, params, state, window, decoder.gather)
    memory = decoder.drafter.observe(params, memory, window, trail, kept)
    drafts, memory = decoder.drafter.propose(params, memory, window[0, kept], 3, greedy)
    return commit(state, trail, kept), memory, drafts

  def expected_drafts(length):
    reference = ReferenceDecoder(TINY, weights.tensors())
    for i in range(length):
      reference.step(tokens[i])
      logits, streams = reference.draft_step(reference.streams[-1], tokens[i + 1])
    drafts = [logits.argmax()]
    for _ in range(2):
      logits, streams = reference.draft_step(streams, drafts[-1])
      drafts.append(logits.argmax())
    return drafts

  heads = []
  for plan in ([1, 5, 2, 0, 4, 3, 5], [5, 5, 5, 5]):
    decoding, end = decoder.start(Sampling.of(), np.zeros((1, 67), bool), np.ones(1, int), 64), 0
    state, memory = decoding.state, decoding.memory
    for kept in plan:
      window = tokens[None, end : end + 6]
      state, memory, drafts = feed_and_draft(
        weights.params, state, memory, window, np.array([kept])
      )
      end += kept
      assert drafts[0].tolist() == expected_drafts(end)
    heads.append(memory.head)
  assert heads[0].length[0] == 19
  assert_same_state(*heads)
