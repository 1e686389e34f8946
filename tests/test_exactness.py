"""Rule 1, on the public pure functions. Nothing here has a tolerance."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnx.model import commit, forward
from fnx.speculative import checkpoint, rollback
from tests.support import (
  assert_same_bits,
  assert_same_state,
  both_dtypes,
  some_tokens,
  stepper,
)

pytestmark = pytest.mark.optimised
TOKENS, OTHER = some_tokens(48), some_tokens(48, seed=1)
WINDOW = 9
and_on_xla = pytest.mark.parametrize(
  "backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)]
)


@functools.cache
def serial(dtype, backend):
  return stepper(dtype, backend).serial(TOKENS)


@and_on_xla
@both_dtypes
def test_a_prompt_split_at_any_point_gives_the_serial_logits_and_state(dtype, backend):
  run, (expected, states) = stepper(dtype, backend), serial(dtype, backend)
  for split in range(25):
    first, state = run.feed(run.start(), TOKENS[:24], kept=split)
    second, state = run.feed(state, TOKENS[split : split + 24])
    assert_same_bits(first[0], expected[:24])
    assert_same_bits(second[0], expected[split : split + 24])
    assert_same_state(state, states[split + 24])


@and_on_xla
@both_dtypes
def test_rejected_drafts_leave_no_trace_in_any_part_of_the_state(dtype, backend):
  run, (expected, states) = stepper(dtype, backend), serial(dtype, backend)
  for length in range(12, 16):
    for kept in range(WINDOW + 1):
      state, end = states[length], length
      for _ in range(2):
        window = np.concatenate([TOKENS[end : end + kept], OTHER[kept:WINDOW]])
        logits, state = run.feed(state, window, kept)
        assert_same_bits(np.asarray(logits)[0, :kept], expected[end : end + kept])
        end += kept
        assert_same_state(state, states[end])
      assert_same_bits(run.feed(state, TOKENS[end : end + WINDOW])[0][0], expected[end:][:WINDOW])


@and_on_xla
@both_dtypes
def test_rows_of_different_lengths_equal_their_solo_runs_at_another_capacity(dtype, backend):
  run = stepper(dtype, backend)
  rows, solos = (
    (TOKENS, OTHER, TOKENS),
    (serial(dtype, backend), run.serial(OTHER), serial(dtype, backend)),
  )
  state, ends = run.start(batch=3, capacity=1031), np.zeros(3, int)
  for kept in ([5, 2, 0], [3, 5, 1], [5, 5, 0], [0, 5, 4], [2, 5, 5], [5, 1, 5]):
    logits, state = run.feed(
      state, [row[end : end + 5] for row, end in zip(rows, ends, strict=True)], kept
    )
    for row, (expected, states) in enumerate(solos):
      assert_same_bits(logits[row], expected[ends[row] : ends[row] + 5])
      assert_same_state(state, states[ends[row] + kept[row]], row)
    ends += kept


@and_on_xla
@both_dtypes
def test_a_scan_that_closes_over_the_weights_gives_the_same_bits(dtype, backend):
  run = stepper(dtype, backend)

  def step(state, pair):
    logits, trail = forward(run.model, run.weights.params, state, pair[None], run.gather)
    return commit(state, trail, 2), logits[0]

  state, logits = jax.jit(lambda: jax.lax.scan(step, run.start(), TOKENS.reshape(-1, 2)))()
  assert_same_bits(logits.reshape(48, -1), serial(dtype, backend)[0])
  assert_same_state(state, serial(dtype, backend)[1][-1])


@and_on_xla
@both_dtypes
def test_a_rollback_equals_never_having_gone_on(dtype, backend):
  run, (expected, states) = stepper(dtype, backend), serial(dtype, backend)
  saved = checkpoint(states[14])
  state = states[14]
  for _ in range(2):  # a checkpoint can be used again
    state = rollback(run.feed(state, OTHER[:24])[1], saved)
    assert_same_state(state, states[14])
    assert_same_bits(run.feed(state, TOKENS[14:38])[0][0], expected[14:38])


def test_a_checkpoint_survives_donation_and_does_not_grow_with_the_context():
  run, (_, states) = stepper("float32", "auto"), serial("float32", "auto")
  state = jax.tree.map(jnp.copy, states[14])
  saved = checkpoint(state)
  donated = jax.jit(lambda state: state.replace(length=state.length + 3), donate_argnums=0)(state)
  assert state.history.is_deleted()
  assert_same_state(rollback(donated, saved), states[14])

  def size(capacity):
    return sum(x.nbytes for x in jax.tree.leaves(checkpoint(run.start(capacity=capacity))))

  assert size(64) == size(4096)


@and_on_xla
@both_dtypes
def test_what_lies_past_the_length_is_never_read(dtype, backend):
  run, (expected, states) = stepper(dtype, backend), serial(dtype, backend)
  attention = states[13].layers[1].mixer
  nan = 0x7FC0 if dtype == "bfloat16" else np.nan
  poisoned = attention.replace(
    keys=attention.keys.at[:, 13:].set(nan),
    values=attention.values.at[:, 13:].set(nan),
    pooled=attention.pooled.at[:, 3:].set(nan),
  )
  layers = states[13].layers[0], states[13].layers[1].replace(mixer=poisoned)
  logits, _ = run.feed(states[13].replace(layers=layers), TOKENS[13:22])
  assert_same_bits(logits[0], expected[13:22])


def test_the_recurrent_state_stays_float32_in_bfloat16():
  memory = np.asarray(serial("bfloat16", "auto")[1][-1].layers[0].mixer.memory)
  assert memory.dtype == np.float32
  assert (memory != memory.astype(jnp.bfloat16).astype(np.float32)).mean() > 0.9


def test_a_token_past_the_capacity_gets_nan_logits():
  run, (_, states) = stepper("float32", "auto"), serial("float32", "auto")
  logits, _ = run.feed(states[48], OTHER[:24])
  assert np.isfinite(logits[0]).all(-1).tolist() == [True] * 16 + [False] * 8


@pytest.mark.parametrize("bad", [-1, 67])
def test_a_row_whose_gather_fails_does_not_disturb_the_others(bad):
  run = stepper("float32", "auto")
  tokens = np.array([TOKENS[:5], [1, 2, bad, 3, 4], TOKENS[:5]], np.int32)
  logits, _ = run.feed(run.start(batch=3, capacity=1031), tokens)
  assert np.isnan(logits[1]).all()
  assert f"token id {bad}" in str(run.gather.errors[1])
  assert_same_bits(logits[2], serial("float32", "auto")[0][:5])
