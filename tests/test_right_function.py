"""Rule 3: the model against the reference decoder, and both against transformers' recording."""

import jax
import numpy as np
import pytest

import fnx
from fnx.config import Rope
from fnx.model import FlashNext, forward, forward_draft, initial_draft_state, initial_state
from fnx.ple import HostGather
from fnx.reference import ReferenceDecoder
from fnx.weights import random_weights
from tests.support import FIXTURES, TINY, Stepper, some_tokens, tiny, tiny_weights

YARN = Rope(
  rope_type="yarn", factor=3, original_max_position_embeddings=90, partial_rotary_factor=0.4
)
SHAPES = {
  "tiny": TINY,
  "no PLE, and every switch flipped": tiny(
    ple_layer_ids=(),
    rope_parameters=YARN,
    tie_word_embeddings=True,
    output_gate_type="silu",
    norm_topk_prob=False,
    mtp_hidden_norm="stream",
    linear_conv_kernel_dim=1,
    indexer_compress_ratio=1,
  ),
}
RECORDED = np.load(FIXTURES / "transformers/expected.npz")


def assert_close(actual, expected):
  np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("shape", SHAPES)
def test_trunk_and_draft_head_match_the_reference(shape):
  weights, tokens = random_weights(SHAPES[shape], dtype="float32"), some_tokens(41)
  tokens[[9, 20, 21]] = TINY.eos_token_id
  model, gather = FlashNext(weights.config), HostGather(weights.table)

  @jax.jit
  def run(params, tokens):
    logits, trail = forward(model, params, initial_state(model, 1, 40), tokens[:, :-1], gather)
    head = initial_draft_state(model, 1, 40)
    guesses, head_trail = forward_draft(model, params, head, trail.streams[-1], tokens[:, 1:])
    return logits, trail.streams, guesses, head_trail.streams[-1]

  logits, streams, guesses, head_streams = jax.device_get(run(weights.params, tokens[None]))
  reference = ReferenceDecoder(weights.config, weights.tensors())
  for t in range(40):
    assert_close(logits[0, t], reference.step(tokens[t]))
    assert_close([layer[0, t] for layer in streams], reference.streams)
    guess, own_streams = reference.draft_step(reference.streams[-1], tokens[t + 1])
    assert_close(guesses[0, t], guess)
    assert_close(head_streams[0, t], own_streams)


def test_the_inexact_forms_compute_the_same_function():
  weights, tokens = tiny_weights(), some_tokens(70)
  run = Stepper(weights, exact=False)
  first, state = run.feed(run.start(capacity=70), tokens[:35], kept=33)
  second, _ = run.feed(state, tokens[33:68])
  expected = ReferenceDecoder(TINY, weights.tensors()).score(tokens)
  assert_close(first[0], expected[:35])
  assert_close(second[0], expected[33:68])


def test_model_and_reference_match_transformers_in_float32():
  engine = fnx.load(FIXTURES / "transformers", dtype="float32")
  reference = ReferenceDecoder(engine.config, engine.weights.tensors())
  assert_close(engine.score(RECORDED["tokens"]), RECORDED["logits"])
  assert_close(reference.score(RECORDED["tokens"]), RECORDED["logits"])


def test_bfloat16_strays_from_float32_no_further_than_in_transformers():
  ours = fnx.load(FIXTURES / "transformers", dtype="bfloat16").score(RECORDED["tokens"])
  theirs = np.abs(RECORDED["logits_bfloat16"] - RECORDED["logits"]).mean()
  assert 0 < np.abs(ours - RECORDED["logits"]).mean() <= theirs


def test_the_reference_reports_a_near_tie_in_routing():
  tensors = tiny_weights().tensors()
  clear = ReferenceDecoder(TINY, tensors)
  clear.score(some_tokens(5))
  assert clear.first_near_tie() is None
  router = "model.language_model.layers.1.mlp.gate.weight"
  tied = ReferenceDecoder(TINY, {**tensors, router: tensors[router] * 1e-7})
  tied.score(some_tokens(5))
  assert tied.first_near_tie() == 0
